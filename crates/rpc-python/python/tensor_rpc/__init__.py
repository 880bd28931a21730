"""Named workers call each other's functions, with tensors as arguments.

It has the API of `torch.distributed.rpc`, and `install()` puts it in that module's place.
"""

from . import _torch, api, backend_registry, constants, functions, internal, options
from ._agent import TensorPipeAgent
from ._agent import get_current as _get_current_rpc_agent
from ._agent import is_set as _is_current_rpc_agent_set
from ._by_name import expose
from ._debug import _get_debug_info, _rref_context_get_debug_info
from ._exceptions import CallTimeoutError, LinkBrokenError, PeerDeadError, PeerLeftError
from ._futures import Future
from ._init import init_rpc
from ._install import install
from ._rref import PyRRef, RRef
from ._workers import WorkerInfo
from .api import (
    _set_rpc_timeout,
    get_rpc_timeout,
    get_worker_info,
    remote,
    rpc_async,
    rpc_sync,
    shutdown,
)
from .backend_registry import (
    BackendType,
    BackendValue,
    backend_registered,
    construct_rpc_backend_options,
    init_backend,
    register_backend,
)
from .options import RpcBackendOptions, TensorPipeRpcBackendOptions

if _torch.torch is not None:
    # It must see each DDP module being made.
    from . import autograd as autograd

__all__ = [
    "BackendType",
    "BackendValue",
    "CallTimeoutError",
    "Future",
    "LinkBrokenError",
    "PeerDeadError",
    "PeerLeftError",
    "PyRRef",
    "RRef",
    "RpcBackendOptions",
    "TensorPipeAgent",
    "TensorPipeRpcBackendOptions",
    "WorkerInfo",
    "_get_current_rpc_agent",
    "_get_debug_info",
    "_is_current_rpc_agent_set",
    "_rref_context_get_debug_info",
    "_set_rpc_timeout",
    "api",
    "backend_registered",
    "backend_registry",
    "constants",
    "construct_rpc_backend_options",
    "expose",
    "functions",
    "get_rpc_timeout",
    "get_worker_info",
    "init_backend",
    "init_rpc",
    "install",
    "internal",
    "is_available",
    "options",
    "register_backend",
    "remote",
    "rpc_async",
    "rpc_sync",
    "shutdown",
]


def is_available() -> bool:
    """Always true."""
    return True
