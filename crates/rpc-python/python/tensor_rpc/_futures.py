"""The futures of calls: torch's own, whose waits can be interrupted and awaited."""

import asyncio
import contextlib
import functools
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from . import _exceptions, _native
from ._torch import torch

T = TypeVar("T")

if TYPE_CHECKING or torch is None:
    from ._plain_future import Future as Future

    AnyFuture = Future
else:
    Future = torch.futures.Future
    # What `then` and `collect_all` give is only this.
    AnyFuture = torch._C.Future

set_result = AnyFuture.set_result
_wait, _value = AnyFuture.wait, AnyFuture.value


def _outcome(read: Callable[[Any], Any], future: Any) -> Any:
    try:
        return read(future)
    except Exception as error:
        raised = _exceptions.detached(error)
    try:
        raise raised
    finally:
        del raised


def wait_interruptibly(future: Any) -> Any:
    if threading.current_thread() is threading.main_thread() and not future.done():
        done = threading.Event()
        AnyFuture.add_done_callback(future, lambda _: done.set())
        # An earlier callback may block, and so hold up that one.
        while not (done.wait(0.05) or future.done()):
            pass
    return _outcome(_wait, future)


def await_future(future: Any) -> Generator[Any, None, Any]:
    if not future.done():
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            # The loop may have closed meanwhile.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(done.set)

        future.add_done_callback(wake)
        yield from done.wait().__await__()
    return _outcome(_wait, future)


def _in_context(context: int, callback: Callable[[Any], Any], future: Any) -> Any:
    outer = _native.current_context()
    _native.set_current_context(context)
    try:
        return callback(future)
    finally:
        _native.set_current_context(outer)


class CallFuture(Future[T]):
    """The future of a call. Whoever waits for it reads the link, and completes it."""

    _pending: _native.Pending
    # A waiter must not run callbacks, which may need a lock that it holds.
    _has_callbacks = False
    _has_devices = False

    if not TYPE_CHECKING:
        __init__ = AnyFuture.__init__

    def wait(self) -> T:
        result: T
        if self._pending.is_inherited:
            if not self.done():
                raise RuntimeError("this call belongs to the parent process, which gets its result")
        elif not self._has_callbacks and self._complete_here():
            result = _outcome(_wait, self)
            return result
        result = wait_interruptibly(self)
        return result

    def _complete_here(self) -> bool:
        if torch is None or torch.is_grad_enabled():
            return self._pending.complete_here()
        # `collect_all` adds callbacks unseen. This also turns gradients on for them.
        with torch.inference_mode(False):
            return self._pending.complete_here()

    def value(self) -> T:
        result: T = _outcome(_value, self)
        return result

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        super().add_done_callback(self._attach(callback))

    def then(self, callback: Callable[[Any], Any]) -> Any:
        return super().then(self._attach(callback))

    def _attach(self, callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
        self._has_callbacks = True
        if (context := _native.current_context()) is not None:
            callback = functools.partial(_in_context, context, callback)
        if not self._has_devices:
            return callback
        # It imports this module.
        from . import _cuda

        return _cuda.following_current_streams(callback)

    def __await__(self) -> Generator[Any, None, T]:
        return await_future(self)


def fail(future: Any, error: BaseException) -> None:
    if isinstance(error, Exception):
        future.set_exception(_exceptions.twin(error))
    else:
        fail(future, RuntimeError(f"reading the result was interrupted by {error!r}"))
        raise error


def start(call: Callable[..., _native.Pending], devices: list[Any], *args: Any) -> CallFuture[Any]:
    future: CallFuture[Any] = CallFuture(devices)
    if devices:
        future._has_devices = True
    future._pending = call(future, *args)
    return future
