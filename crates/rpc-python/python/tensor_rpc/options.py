"""The options of `init_rpc`."""

from collections.abc import Iterable, Mapping
from typing import Any

from ._torch import torch
from .constants import DEFAULT_INIT_METHOD, DEFAULT_NUM_WORKER_THREADS, DEFAULT_RPC_TIMEOUT_SEC

# An index, a name such as "cuda:0", or a torch.device.
DeviceType = Any


class RpcBackendOptions:
    """The options of every backend. A timeout is in seconds, and 0 means none."""

    def __init__(
        self, rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC, init_method: str = DEFAULT_INIT_METHOD
    ) -> None:
        if not hasattr(rpc_timeout, "__float__"):
            raise TypeError(f"rpc_timeout must be a number of seconds, not {rpc_timeout!r}")
        self.rpc_timeout = float(rpc_timeout)
        self.init_method = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """The options of the default backend. `_transports` and `_channels` are ignored."""

    def __init__(
        self,
        *,
        num_worker_threads: int = DEFAULT_NUM_WORKER_THREADS,
        rpc_timeout: float = DEFAULT_RPC_TIMEOUT_SEC,
        init_method: str = DEFAULT_INIT_METHOD,
        device_maps: Mapping[str, Mapping[DeviceType, DeviceType]] | None = None,
        devices: Iterable[DeviceType] | None = None,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        if num_worker_threads <= 0:
            raise RuntimeError(f"num_worker_threads must be positive, got {num_worker_threads}")
        self.num_worker_threads = num_worker_threads
        self._transports = _transports
        self._channels = _channels
        self.device_maps: dict[str, dict[Any, Any]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or ())

    def set_device_map(self, to: str, device_map: Mapping[DeviceType, DeviceType]) -> None:
        """Lets tensors on each key travel to the worker `to`, where they arrive on the value.

        Results come back the opposite way. Repeated calls add up.
        """
        merged = dict(self.device_maps.get(to, {}))
        sources = {target: source for source, target in merged.items()}
        for source, target in (map(_device, pair) for pair in device_map.items()):
            if merged.setdefault(source, target) != target:
                clash = f"{source} to {target} and {merged[source]}"
            elif sources.setdefault(target, source) != source:
                clash = f"{source} and {sources[target]} to {target}"
            else:
                continue
            raise ValueError(
                f"`set_device_map` only supports 1-to-1 mapping, trying to map {clash}"
            )
        self.device_maps[to] = merged

    def set_devices(self, devices: Iterable[DeviceType]) -> None:
        """Sets the GPUs on which handlers get a stream. Default: those that any map names here."""
        listed = [_device(device) for device in devices]
        for device in listed:
            if device.type != "cuda":
                raise ValueError(
                    "`set_devices` expect a list of CUDA devices, "
                    f"but got device type {device.type}."
                )
        self.devices = listed


def _device(device: DeviceType) -> Any:
    if torch is None:
        raise RuntimeError("devices and device maps need torch")
    return torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
