"""Where the native codec turns to for a value that is not plain data."""

from typing import Any

from . import api, internal


class _Foreign:
    """The work of a pickler of the user's, whose table may hold any kind of tensor."""

    def __init__(self, pickled: tuple[bytes, list[Any]]) -> None:
        self._pickled = pickled

    def __reduce__(self) -> tuple[Any, ...]:
        return internal.deserialize, tuple(self._pickled)


def pack(value: Any) -> tuple[bytes, list[Any]]:
    pickler = api._default_pickler
    if pickler is not internal._internal_rpc_pickler:
        value = _Foreign(pickler.serialize(value))
    return internal.serialize(value)


def unpack(pickled: tuple[bytes, list[Any]]) -> Any:
    return internal.deserialize(*pickled)
