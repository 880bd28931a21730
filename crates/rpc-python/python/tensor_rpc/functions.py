"""Decorators for the functions that are called remotely."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


def async_execution(fn: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that returns a future. The caller gets its value, and no thread waits."""

    @functools.wraps(fn)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return fn(*args, **kwargs)

    vars(wrapper)["_wrapped_async_rpc_function"] = fn
    return wrapper
