"""What stands in for `torch.futures.Future` where there is no torch."""

import concurrent.futures
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

T = TypeVar("T")
S = TypeVar("S")


class Future(Generic[T]):
    """A result that is yet to come, with the methods of `torch.futures.Future`."""

    def __init__(self, devices: object = None) -> None:
        self._inner: concurrent.futures.Future[T] = concurrent.futures.Future()

    def done(self) -> bool:
        return self._inner.done()

    def wait(self) -> T:
        return self._inner.result()

    def value(self) -> T:
        if not self.done():
            raise RuntimeError("the future has no value yet")
        return self._inner.result()

    def set_result(self, result: T) -> None:
        self._inner.set_result(result)

    def set_exception(self, result: Exception) -> None:
        self._inner.set_exception(result)

    def add_done_callback(self, callback: Callable[[Any], object]) -> None:
        self._inner.add_done_callback(lambda _: callback(self))

    def then(self, callback: Callable[[Any], S]) -> "Future[S]":
        chained: Future[S] = Future()

        def run(_: object) -> None:
            try:
                chained.set_result(callback(self))
            except Exception as error:
                why = f"Got the following error when running the callback: {error!r}"
                chained.set_exception(RuntimeError(why))

        self.add_done_callback(run)
        return chained

    def __reduce__(self) -> NoReturn:
        raise RuntimeError("Can not pickle a Future")
