"""This process's agent."""

import atexit
import contextlib
import functools
import os
from typing import Any, NoReturn, cast

from . import _futures, _native, _patches
from ._rendezvous import Plan
from ._torch import torch
from ._workers import WorkerInfo
from .options import TensorPipeRpcBackendOptions

NOT_INITIALIZED = "RPC has not been initialized. Call torch.distributed.rpc.init_rpc first."


class TensorPipeAgent:
    """A worker that has joined its group. `store` is what `init_rpc` gives a backend's handler."""

    def __init__(
        self,
        store: Plan,
        name: str,
        rank: int,
        world_size: int | None,
        rpc_backend_options: TensorPipeRpcBackendOptions,
    ) -> None:
        options = rpc_backend_options
        if not isinstance(options, TensorPipeRpcBackendOptions):
            raise TypeError(
                f"`rpc_backend_options` must be a `TensorPipeRpcBackendOptions`. {options}"
            )
        maps = [
            (to, str(source), str(target))
            for to, device_map in options.device_maps.items()
            for source, target in device_map.items()
        ]
        devices = [str(device) for device in options.devices]
        self._options = options
        self.is_static_group = world_size is not None
        self.native = _native.join(name, store, options.num_worker_threads, maps, devices)
        self.native.timeout = options.rpc_timeout
        # Whether the program's references are no longer meant to outlive the agent.
        self.has_released_references = False

    def get_worker_info(self, worker_name: str | int | None = None) -> WorkerInfo:
        return WorkerInfo(*self.native.worker(worker_name))

    def get_worker_infos(self) -> list[WorkerInfo]:
        return [WorkerInfo(*worker) for worker in self.native.workers()]

    def get_link(self, to: str | int | WorkerInfo) -> str | None:
        """The link that is open to a worker: "local", "shm", "tcp" or "grpc"."""
        return self.native.link(to)

    def get_debug_info(self) -> dict[str, str]:
        return {
            "agent.thread_pool_size": str(self._options.num_worker_threads),
            "agent.client_active_calls": str(self.native.open_futures),
        }

    get_metrics = get_debug_info

    def _get_device_map(self, to: str | int | WorkerInfo) -> dict[Any, Any]:
        return {torch.device(a): torch.device(b) for a, b in self.native.device_map(to)}

    def _get_backend_options(self) -> TensorPipeRpcBackendOptions:
        return self._options


class _Absent:
    def __getattr__(self, name: str) -> NoReturn:
        raise (AttributeError(name) if name.startswith("_") else RuntimeError(NOT_INITIALIZED))


_ABSENT = cast(_native.Agent, _Absent())

current: TensorPipeAgent | None = None
# That of `current`. With none, any use of it raises, which spares each call a check.
native = _ABSENT
# The GPUs that the worker uses.
devices: list[Any] = []


def is_set() -> bool:
    return current is not None


def get_current() -> TensorPipeAgent:
    if current is None:
        raise RuntimeError(
            "Current RPC agent is not set! Did you initialize the RPC framework "
            "(e.g. by calling `rpc.init_rpc`)?"
        )
    return current


def start(agent: TensorPipeAgent) -> None:
    """Makes the agent the current one, and lets it serve."""
    global current, native, devices
    devices = [torch.device(name) for name in agent.native.devices()]
    if devices:
        torch.cuda.init()
    current, native = agent, agent.native
    _patches.apply(bool(devices))
    _stop_at_exit(os.getpid())
    native.open()
    if not agent.is_static_group:
        _be_known()


def _be_known() -> None:
    """Returns once every member of a dynamic group can call this worker.

    A member answers only once it knows its caller, so even its refusal will do. Its answer keeps
    this worker from reusing the autograd contexts of an earlier one with its rank.
    """
    _, rank = native.worker(None)
    futures = [
        _futures.start(native.start, [], name, _next_context_of, (rank,), None, -1)
        for name, _ in native.workers()
    ]
    for future in futures:
        with contextlib.suppress(RuntimeError):
            native.contexts.skip_to(future.wait())


def _next_context_of(rank: int) -> int:
    return native.contexts.next_of(rank)


def stop() -> None:
    """Stops the current agent, if there is one, without waiting for its group."""
    global current, native
    if (agent := current) is not None:
        try:
            agent.native.shutdown_now()
        finally:
            # Another thread may have been stopping it too.
            if current is agent:
                current, native = None, _ABSENT
                _patches.undo()


class _Exit:
    """Acts when `atexit` lets go of it, which is after all hooks, since those may use the agent."""

    def __init__(self, process: int) -> None:
        self._process = process

    def __del__(self) -> None:
        if os.getpid() == self._process:
            stop()
            _native.leave_interpreter()


@functools.cache
def _stop_at_exit(process: int) -> None:
    atexit.register(id, _Exit(process))


os.register_at_fork(after_in_child=_native.forked)
