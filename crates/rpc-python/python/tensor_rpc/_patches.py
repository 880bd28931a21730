"""What is changed in torch while an agent runs, so that all its futures act as ours do."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

from . import _futures
from ._futures import AnyFuture, Future
from ._torch import torch

_undo = contextlib.ExitStack()


def apply(has_devices: bool) -> None:
    _replace(AnyFuture, "wait", _futures.wait_interruptibly)
    _replace(AnyFuture, "__await__", _futures.await_future)
    if torch is not None and not hasattr(AnyFuture, "_set_exception"):
        _replace(torch._C, "_collect_all", _collect_all)
    if has_devices:
        # A future on devices pickles its value to find the tensors, and skips what this accepts.
        _replace(torch._jit_internal, "is_rref_instance", _travels_only_in_calls)


def undo() -> None:
    _undo.close()


def _replace(owner: Any, name: str, value: Callable[..., Any]) -> None:
    if name in vars(owner):
        _undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        _undo.callback(delattr, owner, name)
    setattr(owner, name, value)


def _travels_only_in_calls(value: Any) -> bool:
    return hasattr(type(value), "_travels_only_in_calls")


def _collect_all(futures: list[Any]) -> Any:
    """An older torch takes an exception for a result, and so would wait for the other futures."""
    futures, collected = list(futures), Future[list[Any]]()
    successes, endings = itertools.count(1), itertools.count()

    def note(future: Any) -> None:
        try:
            future.value()
        except Exception as error:
            if next(endings) == 0:
                _futures.fail(collected, error)
        else:
            if next(successes) == len(futures):
                collected.set_result(futures)

    for future in futures:
        future.add_done_callback(note)
    if not futures:
        collected.set_result(futures)
    return collected
