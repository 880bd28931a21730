"""Running the function of a call that has come in."""

from collections.abc import Callable
from typing import Any

from . import _profiling
from ._futures import AnyFuture
from ._names import resolve
from ._native import Postponed
from ._profiling import profiler

# What to call, and its arguments.
Request = tuple[Any, tuple[Any, ...], dict[str, Any] | None]


def missing(error: Exception) -> RuntimeError:
    return RuntimeError(
        f"{error}. Default RPC pickler does not serialize function code. Ensure that UDFs are "
        "defined on both caller and callee modules."
    )


def run(request: Request) -> Any:
    func, args, kwargs = request
    if type(func) is str:
        try:
            func = resolve(func)
        except AttributeError as error:
            raise missing(error) from error
    return invoke(func, args, kwargs)


def run_method(value: Any, request: Request) -> Any:
    """The method is its name, a function that takes the value first, or `None` for the value."""
    method, args, kwargs = request
    if method is None:
        return value
    if type(method) is str:
        if ":" not in method:
            return invoke(getattr(value, method), args, kwargs)
        method = resolve(method)
    return invoke(method, (value, *args), kwargs)


def invoke(func: Callable[..., Any], args: Any, kwargs: dict[str, Any] | None) -> Any:
    if profiler._is_profiler_enabled:
        result = _profiling.handler(func, args, kwargs)
    else:
        result = func(*args, **kwargs) if kwargs else func(*args)
    if not hasattr(func, "_wrapped_async_rpc_function"):
        return result
    if not isinstance(result, AnyFuture):
        raise RuntimeError(
            "Functions decorated with @rpc.async_function must return a torch.futures.Future "
            f"object, but got {type(result).__qualname__}"
        )
    return Postponed(result)
