"""References to values on other workers."""

import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from . import _agent, _futures, _native, _profiling, _table
from ._names import name_or_self
from ._profiling import profiler
from ._torch import torch
from ._workers import WorkerInfo
from .constants import UNSET_RPC_TIMEOUT

T = TypeVar("T")


class PyRRef(Generic[T]):
    """A reference to a value that lives on one worker, its owner. It can be passed in calls."""

    _travels_only_in_calls = True
    _reference: _native.Reference
    # The value, if it was wrapped here. Unlike the agent's hold on it, this outlasts a shutdown.
    _wrapped: tuple[T] | None = None
    # The methods that the value is known to have.
    _methods: frozenset[str] = frozenset()

    def __init__(self, value: T, type_hint: object = None) -> None:
        self._reference = _agent.get_current().native.keep(value)
        self._wrapped = (value,)

    def owner(self) -> WorkerInfo:
        return WorkerInfo(*self._reference.owner)

    def owner_name(self) -> str:
        return self._reference.owner[0]

    def is_owner(self) -> bool:
        return self._reference.is_owner

    def confirmed_by_owner(self) -> bool:
        """Always true: a reference can be used and passed on at once."""
        return True

    def local_value(self) -> T:
        """On the owner: the value itself, once it has been made."""
        reference = self._reference
        if not reference.is_owner:
            raise RuntimeError(
                f"For {self}, can't call localValue() on user. Call it on owner {self.owner()}"
            )
        if self._wrapped and reference.is_deleted:
            return self._wrapped[0]
        value: T = reference.local()
        return value

    def to_here(self, timeout: float = UNSET_RPC_TIMEOUT) -> T:
        """A copy of the value, once it has been made. On the owner it is the value itself."""
        reference = self._reference
        if reference.is_owner:
            return self.local_value()
        if reference.is_deleted:
            raise RuntimeError(
                f"{self} has been deleted. Cannot call to_here() on it after deletion."
            )
        value: T = self._send("sync", reference.call, None, (), None, timeout)
        return value

    def rpc_sync(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """For calls to the value's methods, as in `rref.rpc_sync().forward(x)`."""
        return _Proxy(self, "sync", self._reference.call, timeout)

    def rpc_async(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """As `rpc_sync`, with a future for each result."""
        return _Proxy(self, "async", self._start, timeout)

    def remote(self, timeout: float = UNSET_RPC_TIMEOUT) -> Any:
        """As `rpc_sync`, with a reference to each result."""
        return _Proxy(self, "remote", self._remote, timeout)

    def backward(self, dist_autograd_ctx_id: int = -1, retain_graph: bool = False) -> None:
        """Runs a backward pass from the value: in a context, or on the owner a local one."""
        if self.is_owner():
            _backward(self.local_value(), dist_autograd_ctx_id, retain_graph)
        elif dist_autograd_ctx_id == -1:
            raise RuntimeError("User RRefs require 'dist_autograd_ctx_id' to be specified")
        else:
            self._apply(_backward, dist_autograd_ctx_id, retain_graph, timeout=0)

    def _apply(
        self, function: Callable[..., Any], *args: Any, timeout: float = UNSET_RPC_TIMEOUT
    ) -> Any:
        """Runs `function(value, *args)` on the owner."""
        return self._reference.call(name_or_self(function), args, None, timeout)

    def _send(self, mode: str, send: Callable[..., Any], method: str | None, *rest: Any) -> Any:
        if profiler._is_profiler_enabled:
            return _profiling.call(
                mode, method or "to_here", self.owner_name(), send, method, *rest
            )
        return send(method, *rest)

    def _start(self, *request: Any) -> _futures.CallFuture[Any]:
        return _futures.start(self._reference.start, _agent.devices, *request)

    def _remote(self, method: str, args: Any, kwargs: Any, timeout: float) -> "PyRRef[Any]":
        # Nobody may ever read the result, so a wrong name is reported here.
        if method not in self._methods:
            self._apply(_check_attribute, method, timeout=timeout)
            self._methods |= {method}
        return around(self._reference.remote(method, args, kwargs, timeout))

    def _get_type(self, timeout: float = UNSET_RPC_TIMEOUT, blocking: bool = True) -> Any:
        future = self._start(name_or_self(type), (), None, timeout)
        return future.wait() if blocking else future

    def _get_future(self) -> _futures.CallFuture[None]:
        """Completes once the value has been made, or the call that makes it has timed out."""
        left = self._reference.time_left
        # If it has been made, saying so still takes a moment.
        return self._start(name_or_self(_ignore), (), None, 0 if left is None else max(left, 0.5))

    def _fork(self) -> _native.Reference:
        if self._reference.is_deleted:
            raise RuntimeError(f"Cannot call fork an UserRRef after deletion. {self}")
        return self._reference

    def _serialize(self) -> tuple["PyRRef[T]"]:
        return (self,)

    @staticmethod
    def _deserialize(serialized: tuple["PyRRef[T]"]) -> "PyRRef[T]":
        return serialized[0]

    def __reduce__(self) -> tuple[Any, ...]:
        reduction = _table.set_aside(self)
        if reduction is None:
            raise RuntimeError(
                "Can not pickle rref in python pickler, rref can only be pickled when using RPC"
            )
        self._fork()
        return reduction

    def __repr__(self) -> str:
        name = "GloballyUniqueId(created_on={}, local_id={})".format(*self._reference.name)
        return f"OwnerRRef({name})" if self.is_owner() else f"UserRRef(RRefId = {name})"


class RRef(PyRRef[T]):
    """`RRef(value)` is a reference to a value of this worker's."""


def around(reference: _native.Reference) -> PyRRef[Any]:
    rref: PyRRef[Any] = object.__new__(PyRRef)
    rref._reference = reference
    return rref


class _Proxy:
    # It is mangled, so that it hides no method of the value's.
    __slots__ = ("__way",)

    def __init__(self, *way: Any) -> None:
        self.__way = way

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(_call_method, self.__way, method)


def _call_method(way: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    rref, mode, send, timeout = way
    return rref._send(mode, send, method, args, kwargs or None, timeout)


def _backward(value: Any, context_id: int, retain_graph: bool) -> None:
    from .autograd import backward

    if not isinstance(value, torch.Tensor):
        raise RuntimeError("RRef should contain a tensor for .backward()")
    if context_id == -1:
        value.backward(retain_graph=retain_graph)
    else:
        backward(context_id, [value], retain_graph)


def _check_attribute(value: Any, name: str) -> None:
    getattr(value, name)


def _ignore(value: Any) -> None:
    pass
