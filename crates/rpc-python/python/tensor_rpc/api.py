"""Calls, rounds and shutdown."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ParamSpec, TypeVar

from . import _agent, _futures, _profiling
from ._agent import get_current as _get_current_rpc_agent
from ._agent import is_set as _is_current_rpc_agent_set
from ._profiling import profiler
from ._rref import PyRRef, RRef, around
from ._torch import torch
from ._workers import WorkerInfo
from .constants import DEFAULT_SHUTDOWN_TIMEOUT, UNSET_RPC_TIMEOUT
from .internal import _internal_rpc_pickler

__all__ = [
    "PyRRef",
    "RRef",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_is_current_rpc_agent_set",
    "get_rpc_timeout",
    "get_worker_info",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]

P = ParamSpec("P")
R = TypeVar("R")
Worker = str | int | WorkerInfo

logger = logging.getLogger(__name__)

_ignore_rref_leak = True
_default_pickler: Any = _internal_rpc_pickler
# Inside `_wait_all`, its `future_list` has the futures of this thread's calls.
_thread_local_var = threading.local()


def rpc_sync(
    to: Worker,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> Any:
    """Runs `func(*args, **kwargs)` on the worker `to`, and returns the result.

    `func` travels by name, so both workers must have it. A string names a Rust function, or one
    that has `@expose`. The timeout is in seconds, and 0 means none.
    """
    if profiler._is_profiler_enabled:
        request = to, func, args, kwargs, timeout
        return _profiling.call("sync", func, to, _agent.native.call, *request)
    return _agent.native.call(to, func, args, kwargs, timeout)


def rpc_async(
    to: Worker,
    func: Callable[..., Any] | str,
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> _futures.CallFuture[Any]:
    """As `rpc_sync`, but returns a future at once. The arguments are sent as they are now.

    It waits only while the queue of calls to that worker is full.
    """
    request = _agent.native.start, _agent.devices, to, func, args, kwargs, timeout
    if profiler._is_profiler_enabled:
        future = _profiling.call("async", func, to, _futures.start, *request)
    else:
        future = _futures.start(*request)
    if "future_list" in _thread_local_var.__dict__:
        _thread_local_var.future_list.append(future)
    return future


def remote(
    to: Worker,
    func: Callable[..., Any],
    args: Iterable[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    timeout: float = UNSET_RPC_TIMEOUT,
) -> PyRRef[Any]:
    """As `rpc_async`, but the result stays on `to`, and this returns a reference to it."""
    request = to, func, args, kwargs, timeout
    if profiler._is_profiler_enabled:
        return around(_profiling.call("remote", func, to, _agent.native.remote, *request))
    return around(_agent.native.remote(*request))


def get_worker_info(worker_name: str | int | None = None) -> WorkerInfo:
    """The worker with this name or rank, or else this one."""
    return WorkerInfo(*_agent.native.worker(worker_name))


def get_rpc_timeout() -> float:
    """The default timeout of calls, in seconds."""
    return _agent.native.timeout


def _set_rpc_timeout(seconds: float) -> None:
    _agent.get_current().native.timeout = seconds


def _require_initialized(func: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(func)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not _agent.is_set():
            raise RuntimeError(_agent.NOT_INITIALIZED)
        return func(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def _use_rpc_pickler(rpc_pickler: Any) -> Iterator[None]:
    global _default_pickler
    earlier, _default_pickler = _default_pickler, rpc_pickler
    try:
        yield
    finally:
        _default_pickler = earlier


@contextlib.contextmanager
def _wait_all() -> Iterator[None]:
    """Waits, at its end, for every `rpc_async` that this thread makes inside it."""
    _thread_local_var.future_list = futures = list[Any]()
    try:
        yield
    finally:
        del _thread_local_var.future_list
        torch.futures.wait_all(futures)


def _all_gather(
    obj: Any, worker_names: Iterable[str] | None = None, timeout: float = UNSET_RPC_TIMEOUT
) -> dict[str, Any]:
    """Gives each of the workers, by default all that run Python, the `obj` of each by name.

    By default it waits for them without limit, and only the values' own handling is timed.
    """
    native = _agent.native
    names = list(worker_names or ()) or _everyone()
    gathered, handling = native.all_gather(obj, names, max(timeout, 0))
    limit = native.timeout if timeout == UNSET_RPC_TIMEOUT else timeout
    if handling > limit > 0:
        raise RuntimeError(
            "RPC ran for more than set timeout: pickling and unpickling the values "
            f"timed out in _all_gather after {limit:.2f} seconds"
        )
    return gathered


def _everyone() -> list[str]:
    names = _agent.native.python_workers()
    if not _agent.get_current().is_static_group:
        raise RuntimeError(
            "workers may still be joining this dynamic group, so name the workers of a round"
        )
    return names


def _barrier(worker_names: Iterable[str]) -> None:
    """Waits for these workers, or with none for all. As in PyTorch, a failure is only logged."""
    names = list(worker_names) or _everyone()
    try:
        _all_gather(None, names)
    except RuntimeError:
        logger.exception("Failed to complete barrier")


def _wait_all_workers(timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    _all_gather(None, timeout=timeout)


def _delete_all_user_and_unforked_owner_rrefs() -> None:
    _agent.get_current().has_released_references = True


@_require_initialized
def shutdown(graceful: bool = True, timeout: float = DEFAULT_SHUTDOWN_TIMEOUT) -> None:
    """Stops this worker. If graceful, it first serves until all have called this and are idle.

    In a dynamic group it waits only for its own calls. It raises if a worker has died, or once a
    timeout other than 0 has passed. The worker has stopped even then.
    """
    agent = _agent.get_current()
    try:
        if graceful:
            _conclude(agent, timeout)
    finally:
        _agent.stop()
    *_, held = agent.native.reference_counts()
    if held and not (_ignore_rref_leak or agent.has_released_references):
        raise RuntimeError(f"Leaking RRef: the program still holds {held}")


def _conclude(agent: _agent.TensorPipeAgent, timeout: float) -> None:
    start = time.monotonic()
    agent.native.note_shutdown()
    if agent.is_static_group:
        try:
            _wait_all_workers(timeout)
        except RuntimeError:
            if time.monotonic() - start >= timeout > 0:
                raise
            # A worker is gone. The living still need this one, and the agent will report the loss.
    _delete_all_user_and_unforked_owner_rrefs()
    left = max(start + timeout - time.monotonic(), 0.001) if timeout > 0 else 0
    agent.native.shutdown(left)
