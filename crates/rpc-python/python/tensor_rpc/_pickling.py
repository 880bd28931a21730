"""Where the native codec turns to for a value that is not plain data."""

from typing import Any

from . import _table, api, internal
from ._torch import torch

if torch is not None:
    from .autograd import _boundary

# A pickle, its table, and what distributed autograd has recorded of that.
Packed = tuple[bytes, list[Any], Any]


def pack(value: Any, recording: tuple[int, str, bool] | None) -> Packed:
    token = _table.is_recorded.set(recording is not None)
    try:
        data, table = api._default_pickler.serialize(value)
    finally:
        _table.is_recorded.reset(token)
    table = list(table)
    return data, table, recording and _boundary.record_sent(table, *recording)


def unpack(packed: Packed) -> Any:
    data, table, record = packed
    if record:
        _boundary.record_received(table, record)
    return internal.deserialize(data, table)


class _Nested:
    def __init__(self, packed: Packed) -> None:
        self._packed = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return unpack, (self._packed,)


def nest(packed: Packed) -> Packed:
    return *internal.serialize(_Nested(packed)), None
