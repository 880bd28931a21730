"""Torch's CUDA streams for handlers, callbacks and the values behind references."""

from collections.abc import Callable
from typing import Any

from . import _agent
from ._torch import torch


def current_stream(index: int) -> int:
    return int(torch.cuda.current_stream(index).cuda_stream)


def no_bytes(index: int) -> Any:
    return torch.empty(0, dtype=torch.uint8, device=torch.device("cuda", index))


class OwnStreams:
    """Makes a stream from torch's pool the current one on each of the worker's devices."""

    def __init__(self) -> None:
        self._device = torch.cuda.current_device()
        self._earlier = [torch.cuda.current_stream(device) for device in _agent.devices]
        self._enter([torch.cuda.Stream(device) for device in _agent.devices])

    def leave(self) -> None:
        self._enter(self._earlier)

    def _enter(self, streams: list[Any]) -> None:
        for stream in streams:
            torch.cuda.set_stream(stream)
        # Setting a stream also sets the device.
        torch.cuda.set_device(self._device)


def mark() -> list[tuple[Any, Any]]:
    """Where the current streams are now."""
    return [(device, torch.cuda.current_stream(device).record_event()) for device in _agent.devices]


def follow(marks: list[tuple[Any, Any]]) -> None:
    for device, event in marks:
        torch.cuda.current_stream(device).wait_event(event)


class Uses:
    """Orders the uses of one value, any of which may change it in place."""

    def __init__(self) -> None:
        self._made = mark()
        self._streams: set[tuple[Any, Any]] = set()

    def join(self) -> None:
        """The current streams follow its making, and what its users have launched so far."""
        follow(self._made)
        for device, stream in list(self._streams):
            torch.cuda.current_stream(device).wait_stream(stream)
        self._streams.update([(it, torch.cuda.current_stream(it)) for it in _agent.devices])


def following_current_streams(callback: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A callback runs on other streams, and may use what was launched before it was attached."""
    marks = mark()

    def resume(future: Any) -> Any:
        follow(marks)
        return callback(future)

    return resume
