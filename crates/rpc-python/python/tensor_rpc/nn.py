"""A module that lives on another worker."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map

from . import _agent, _table, api
from ._names import name_or_self
from ._rref import PyRRef, RRef
from .constants import UNSET_RPC_TIMEOUT

__all__ = ["RemoteModule"]

# All that a copy on another worker has. The two methods come after these.
_REMOTE_MODULE_PICKLED_ATTRIBUTES = (
    "on",
    "device",
    "is_device_map_set",
    "is_scriptable",
    "module_rref",
)

_UNSUPPORTED = """
    add_module apply bfloat16 buffers children cpu cuda double extra_repr float half ipu
    load_state_dict modules named_buffers named_children named_modules named_parameters parameters
    register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_parameter requires_grad_ share_memory state_dict to type xpu zero_grad
"""


class RemoteModule(torch.nn.Module):
    """Makes `module_cls(*args, **kwargs)` on another worker, and runs its `forward` there.

    `remote_device` is "name", "name/cuda:0" or "rank:1/cpu". On a GPU, inputs move to the module's
    device. Outputs then stay on GPUs if there is a device map for that worker, or else move to
    the CPU.
    """

    _travels_only_in_calls = True
    on: str | int
    device: str
    module_rref: PyRRef[Any]

    def __init__(
        self,
        remote_device: str,
        module_cls: Callable[..., Any],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        on, device = _parse(remote_device)
        self._attach(
            on, device, api.remote(on, _make, (module_cls, args or (), kwargs or {}, device))
        )

    @staticmethod
    def init_from_module_rref(
        remote_device: str, module_rref: PyRRef[Any], _module_interface_cls: object = None
    ) -> "RemoteModule":
        """One for a module that has been made already."""
        module: RemoteModule = torch.nn.Module.__new__(RemoteModule)
        torch.nn.Module.__init__(module)
        module._attach(*_parse(remote_device), module_rref)
        return module

    def _attach(self, on: str | int, device: str, rref: PyRRef[Any]) -> None:
        is_mapped = bool(_agent.native.device_map(rref.owner_name()))
        values = on, device, is_mapped, False, rref
        self.__dict__.update(zip(_REMOTE_MODULE_PICKLED_ATTRIBUTES, values, strict=True))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self.module_rref, self.device, self.is_device_map_set, *args, **kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> Any:
        """As `forward`, but returns a future."""
        return _start(self.module_rref, self.device, self.is_device_map_set, *args, **kwargs)

    def remote_parameters(self, recurse: bool = True) -> list[PyRRef[Any]]:
        """References to the parameters, for a `DistributedOptimizer`."""
        rrefs: list[PyRRef[Any]] = self.module_rref._apply(_parameters, recurse)
        return rrefs

    def get_module_rref(self) -> PyRRef[Any]:
        return self.module_rref

    def train(self, mode: bool = True) -> "RemoteModule":
        self.module_rref._apply(_train, mode)
        self.training = mode
        return self

    def __repr__(self) -> str:
        return f"RemoteModule({self.on}/{self.device})"

    def __getattr__(self, name: str) -> Any:
        # One that came in a call gets a module's own attributes when it first needs them.
        if "_modules" not in vars(self):
            torch.nn.Module.__init__(self)
            return getattr(self, name)
        return super().__getattr__(name)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        if _table.outgoing.get() is None:
            raise RuntimeError(
                "Cannot pickle RemoteModule in python pickler. "
                "RemoteModule can only be pickled when using RPC"
            )
        return _arrive, (type(self), self.on, self.device, self.module_rref)


def _refusal(name: str) -> Callable[..., NoReturn]:
    advice = ". Please use ``remote_parameters`` instead." if name == "parameters" else ""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(f"Method ``{name}`` not supported for RemoteModule{advice}")

    return refuse


for _name in _UNSUPPORTED.split():
    setattr(RemoteModule, _name, _refusal(_name))

_RemoteModule = RemoteModule


def _parse(remote_device: str) -> tuple[str | int, str]:
    if not isinstance(remote_device, str):
        raise TypeError(f"remote_device must be a string such as 'name/cpu', not {remote_device!r}")
    worker, _, device = (part.strip() for part in remote_device.partition("/"))
    kind, _, rank = worker.partition(":")
    if not worker or "/" in device:
        raise ValueError(
            f"Could not parse remote_device: {remote_device}. The valid format is "
            "'<workername>/<device>' or 'rank:<rank>/<device>'"
        )
    on = int(rank) if kind.lower() == "rank" and rank.isdecimal() else worker
    return on, str(torch.device(device.lower() or "cpu"))


def _arrive(
    class_: type[RemoteModule], on: str | int, device: str, rref: PyRRef[Any]
) -> RemoteModule:
    module: RemoteModule = torch.nn.Module.__new__(class_)
    module._attach(on, device, rref)
    if class_ is RemoteModule:
        # As in PyTorch, a copy has these as attributes.
        route = rref, device, module.is_device_map_set
        module.__dict__["forward_async"] = functools.partial(_start, *route)
        module.__dict__["forward"] = functools.partial(_call, *route)
    return module


def _call(rref: PyRRef[Any], device: str, is_mapped: bool, /, *args: Any, **kwargs: Any) -> Any:
    return rref._apply(_forward, device, is_mapped, args, kwargs)


def _start(rref: PyRRef[Any], device: str, is_mapped: bool, /, *args: Any, **kwargs: Any) -> Any:
    request = device, is_mapped, args, kwargs
    return rref._start(name_or_self(_forward), request, None, UNSET_RPC_TIMEOUT)


def _make(class_: Callable[..., Any], args: Any, kwargs: dict[str, Any], device: str) -> Any:
    module = class_(*args, **kwargs)
    if not isinstance(module, torch.nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, "
            f"but it returns an instance of {type(module)}."
        )
    return module.to(device)


def _forward(module: Any, device: str, is_mapped: bool, args: Any, kwargs: dict[str, Any]) -> Any:
    if device == "cpu":
        return module.forward(*args, **kwargs)
    args, kwargs = _move((args, kwargs), device)
    output = module.forward(*args, **kwargs)
    return output if is_mapped else _move(output, "cpu")


def _move(value: Any, device: str) -> Any:
    def can_move(it: Any) -> bool:
        # A packed sequence keeps a part of itself on the CPU.
        return isinstance(it, torch.Tensor | PackedSequence)

    return tree_map(lambda it: it.to(device) if can_move(it) else it, value, is_leaf=can_move)


def _parameters(module: Any, recurse: bool) -> list[RRef[Any]]:
    return [RRef(parameter) for parameter in module.parameters(recurse)]


def _train(module: Any, mode: bool) -> None:
    module.train(mode)
