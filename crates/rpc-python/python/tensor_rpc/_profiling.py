"""Calls as ranges in `torch.profiler`, under the names that PyTorch's RPC gives them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

from . import _agent
from ._names import label
from ._torch import torch

T = TypeVar("T")

# Callers look at its flag first, which costs less than any function would.
profiler: Any = torch.autograd.profiler if torch else SimpleNamespace(_is_profiler_enabled=False)


def call(mode: str, callee: Any, to: Any, send: Callable[..., T], *args: Any) -> T:
    """Runs `send(*args)` in a range. For the mode "async" that lasts until its future is done."""
    ends = (_agent.native.worker(worker)[0] for worker in (None, to))
    with profiler.record_function(f"rpc_{mode}#{label(callee)}({' -> '.join(ends)})") as record:
        result = send(*args)
        if mode == "async":
            record._call_end_callbacks_on_future(result)
        return result


def handler(func: Callable[..., T], args: Any, kwargs: dict[str, Any] | None) -> T:
    with profiler.record_function(f"rpc_handler#{label(func)}"):
        return func(*args, **kwargs or {})
