"""The futures of calls: torch's own, whose waits can be interrupted and awaited."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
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
_wait = AnyFuture.wait


def _wait_interruptibly(future: Any) -> Any:
    if threading.current_thread() is threading.main_thread() and not future.done():
        done = threading.Event()
        AnyFuture.add_done_callback(future, lambda _: done.set())
        # An earlier callback may block, and so hold up that one.
        while not (done.wait(0.05) or future.done()):
            pass
    return _wait(future)


def _await(future: Any) -> Generator[Any, None, Any]:
    if not future.done():
        loop, done = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            # The loop may have closed meanwhile.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(done.set)

        future.add_done_callback(wake)
        yield from done.wait().__await__()
    return _wait(future)


def extend_torch() -> None:
    """While an agent runs, the futures that torch derives from ours act as ours do."""
    class_: Any = AnyFuture
    class_.wait, class_.__await__ = _wait_interruptibly, _await


def restore_torch() -> None:
    class_: Any = AnyFuture
    class_.wait = _wait
    del class_.__await__


class CallFuture(Future[T]):
    """The future of a call. Whoever waits for it reads the link, and completes it."""

    _pending: _native.Pending | None = None

    if not TYPE_CHECKING:
        __init__ = AnyFuture.__init__

    def wait(self) -> T:
        pending = self._pending
        is_done = pending is not None and pending.complete_here()
        result: T = _wait(self) if is_done else _wait_interruptibly(self)
        return result

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        # A waiter must not run callbacks, which may need a lock that it holds.
        self._pending = None
        super().add_done_callback(callback)

    def then(self, callback: Callable[[Any], Any]) -> Any:
        self._pending = None
        return super().then(callback)

    def __await__(self) -> Generator[Any, None, T]:
        return _await(self)

    def _fail(self, error: BaseException) -> None:
        if isinstance(error, Exception):
            self.set_exception(error)
        else:
            self.set_exception(RuntimeError(f"reading the result was interrupted by {error!r}"))
            raise error


def start(call: Callable[..., _native.Pending], devices: list[Any], *args: Any) -> CallFuture[Any]:
    future: CallFuture[Any] = CallFuture(devices)
    future._pending = call(future, *args)
    return future
