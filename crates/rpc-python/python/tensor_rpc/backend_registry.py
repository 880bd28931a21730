"""The backends of `init_rpc`. Programs written for PyTorch know ours as TENSORPIPE."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from . import _agent
from .constants import DEFAULT_INIT_METHOD, DEFAULT_RPC_TIMEOUT_SEC
from .options import TensorPipeRpcBackendOptions


class BackendValue(NamedTuple):
    construct_rpc_backend_options_handler: Callable[..., Any]
    init_backend_handler: Callable[..., Any]


class _Backends(enum.Enum):
    def __repr__(self) -> str:
        return f"BackendType.{self.name}"


def _options(rpc_timeout: float, init_method: str, **options: Any) -> TensorPipeRpcBackendOptions:
    return TensorPipeRpcBackendOptions(rpc_timeout=rpc_timeout, init_method=init_method, **options)


def _enumerate(backends: dict[str, BackendValue]) -> Any:
    make: Any = _Backends
    return make("BackendType", backends, module=__name__)


BackendType = _enumerate({"TENSORPIPE": BackendValue(_options, _agent.TensorPipeAgent)})


def backend_registered(backend_name: str) -> bool:
    return backend_name in BackendType.__members__


def register_backend(
    backend_name: str,
    construct_rpc_backend_options_handler: Callable[..., Any],
    init_backend_handler: Callable[..., Any],
) -> Any:
    """Adds a backend. Its second handler must get its agent from `init_backend` for TENSORPIPE."""
    global BackendType
    if backend_registered(backend_name):
        raise RuntimeError(f"RPC backend {backend_name}: already registered")
    value = BackendValue(construct_rpc_backend_options_handler, init_backend_handler)
    BackendType = _enumerate({backend_name: value} | {it.name: it.value for it in BackendType})
    return BackendType[backend_name]


def construct_rpc_backend_options(
    backend: Any,
    rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
    init_method: str = DEFAULT_INIT_METHOD,
    **kwargs: Any,
) -> Any:
    return backend.value.construct_rpc_backend_options_handler(rpc_timeout, init_method, **kwargs)


def init_backend(backend: Any, *args: Any, **kwargs: Any) -> Any:
    return backend.value.init_backend_handler(*args, **kwargs)
