"""Joining a group."""

import operator
from typing import Any

from . import _agent, _rendezvous, _workers, backend_registry
from .options import RpcBackendOptions, TensorPipeRpcBackendOptions


def init_rpc(
    name: str,
    backend: Any = None,
    rank: int = -1,
    world_size: int | None = None,
    rpc_backend_options: RpcBackendOptions | None = None,
) -> None:
    """Joins a group as the worker `name`, and starts serving calls.

    With a `world_size` it waits for all workers. Without one the group is dynamic.
    """
    options = _ours(rpc_backend_options)
    if backend is not None and not isinstance(backend, backend_registry._Backends):
        raise TypeError("Argument backend must be a member of BackendType")
    if options is not None and not isinstance(options, RpcBackendOptions):
        raise TypeError("Argument rpc_backend_options must be an instance of RpcBackendOptions")
    backend = backend or _backend_for(options)
    options = options or backend_registry.construct_rpc_backend_options(backend)
    # A forked child may join on its own.
    if _agent.is_set() and not _agent.native.is_inherited:
        raise RuntimeError("RPC is already initialized")
    _workers.check_name(name)
    size = None if world_size is None else operator.index(world_size)
    plan = _rendezvous.plan(options.init_method, operator.index(rank), size)
    agent = backend_registry.init_backend(
        backend,
        store=plan,
        name=name,
        rank=plan.rank,
        world_size=plan.world_size,
        rpc_backend_options=options,
    )
    _agent.start(agent)


def _backend_for(options: RpcBackendOptions | None) -> Any:
    if options is None:
        return backend_registry.BackendType.TENSORPIPE
    for backend in backend_registry.BackendType:
        if isinstance(options, type(backend_registry.construct_rpc_backend_options(backend))):
            return backend
    raise TypeError(f"Could not infer backend for options {options}")


def _ours(options: Any) -> Any:
    """Options that were made before `install()` are torch's."""
    if type(options).__module__ != "torch.distributed.rpc.options":
        return options
    names = "num_worker_threads", "rpc_timeout", "init_method", "device_maps", "devices"
    return TensorPipeRpcBackendOptions(**{name: getattr(options, name) for name in names})
