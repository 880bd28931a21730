"""The pickler for values that are not plain data, and the hooks that replace it."""

import copyreg
import enum
import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _serving, _table, _tensors

# Programs may put others in their place, such as cloudpickle's.
_pickler: Any = pickle.Pickler
_unpickler: Any = pickle.Unpickler


class RPCExecMode(enum.Enum):
    SYNC = "sync"
    ASYNC = "async"
    ASYNC_JIT = "async_jit"
    REMOTE = "remote"


class PythonUDF(NamedTuple):
    func: Any
    args: Any
    kwargs: Any


@functools.cache
def _recording(base: Any) -> Any:
    """A pickler that sets aside every tensor which requires a gradient, whatever its class."""
    inherited = getattr(base, "reducer_override", lambda self, value: NotImplemented)

    def reducer_override(self: Any, value: Any) -> Any:
        if _tensors.is_recorded(value):
            return _tensors.reduce_recorded(value)
        return inherited(self, value)

    return type("RecordingPickler", (base,), {"reducer_override": reducer_override})


class _InternalRPCPickler:
    """Pickles a value, with its tensors, arrays and references in a table beside it."""

    def __init__(self) -> None:
        self._dispatch_table = _tensors.reducers()

    def _register_reducer(self, obj_class: type, reducer: Callable[[Any], Any]) -> None:
        self._dispatch_table.setdefault(obj_class, reducer)

    def serialize(self, obj: Any) -> tuple[bytes, list[Any]]:
        table: list[Any] = []
        file = io.BytesIO()
        class_ = _recording(_pickler) if _table.is_recorded.get() else _pickler
        pickler = class_(file, 5)
        numpy = sys.modules.get("numpy")
        arrays = {numpy.ndarray: _tensors.reduce_array} if numpy else {}
        pickler.dispatch_table = {**copyreg.dispatch_table, **arrays, **self._dispatch_table}
        token = _table.outgoing.set(table)
        try:
            pickler.dump(obj)
        finally:
            _table.outgoing.reset(token)
        return file.getvalue(), table

    def deserialize(self, binary_data: bytes, tensor_table: list[Any]) -> Any:
        token = _table.incoming.set(tensor_table)
        try:
            return _unpickler(io.BytesIO(binary_data)).load()
        except AttributeError as error:
            raise _serving.missing(error) from error
        finally:
            _table.incoming.reset(token)


_internal_rpc_pickler = _InternalRPCPickler()


def serialize(obj: Any) -> tuple[bytes, list[Any]]:
    return _internal_rpc_pickler.serialize(obj)


def deserialize(binary_data: bytes, tensor_table: list[Any]) -> Any:
    return _internal_rpc_pickler.deserialize(binary_data, tensor_table)


def _build_rpc_profiling_key(
    exec_type: RPCExecMode, func_name: str, current_worker_name: str, dst_worker_name: str
) -> str:
    return f"rpc_{exec_type.value}#{func_name}({current_worker_name} -> {dst_worker_name})"
