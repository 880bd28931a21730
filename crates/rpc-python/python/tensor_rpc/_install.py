"""Putting this package in the place of torch's RPC."""

import importlib
import multiprocessing
import sys
from types import FunctionType, ModuleType
from typing import Any

from ._names import resolve
from ._torch import torch

# Our module for each of torch's.
_MODULES = {
    "torch.distributed.rpc": "tensor_rpc",
    **{
        f"torch.distributed.rpc.{name}": f"tensor_rpc.{name}"
        for name in ("api", "backend_registry", "constants", "functions", "internal", "options")
    },
    "torch.distributed.autograd": "tensor_rpc.autograd",
    "torch.distributed.optim.optimizer": "tensor_rpc.optim",
    "torch.distributed.nn.api.remote_module": "tensor_rpc.nn",
}
# Importing it takes seconds. While torch has RPC, it finds our optimizer by itself.
_OPTIM = "torch.distributed.optim"
_NN = "torch.distributed.nn"
# What libraries take from torch's extension module.
_PRIVATE = "PyRRef", "WorkerInfo", "_get_current_rpc_agent", "_is_current_rpc_agent_set"


def install() -> None:
    """Makes `torch.distributed.rpc` this package, here and in processes that this one starts.

    Modules that have imported names from it already get ours in their place.
    """
    if torch is None:
        raise RuntimeError("install() needs torch. Without it, use `import tensor_rpc as rpc`")
    replaced: dict[int, tuple[Any, Any]] = {}
    for name, ours in _MODULES.items():
        _replace(name, importlib.import_module(ours), replaced)
    private = sys.modules.get("torch._C._distributed_rpc") or _replace(
        "torch._C._distributed_rpc", ModuleType("torch._C._distributed_rpc"), replaced
    )
    for name in _PRIVATE:
        setattr(private, name, getattr(sys.modules["tensor_rpc"], name))
    for package, name in (_OPTIM, "optim:DistributedOptimizer"), (_NN, "nn:RemoteModule"):
        if package in sys.modules:
            setattr(sys.modules[package], name.partition(":")[2], resolve(f"tensor_rpc.{name}"))
    if replaced:
        _rebind(replaced)
    # A spawned process is given a pickle of this.
    process: Any = multiprocessing.current_process()
    process._config["tensor_rpc"] = _Installation()


def _replace(name: str, ours: ModuleType, replaced: dict[int, tuple[Any, Any]]) -> ModuleType:
    """Adds what is replaced, and its replacement, by the former's id."""
    theirs = sys.modules.get(name)
    if theirs is not None and theirs is not ours:
        replaced[id(theirs)] = theirs, ours
        for attribute, old in vars(theirs).items():
            new = vars(ours).get(attribute)
            if _is_from(old, "torch") and _is_from(new, "tensor_rpc"):
                replaced[id(old)] = old, new
    parent, _, attribute = name.rpartition(".")
    sys.modules[name] = ours
    if parent != _OPTIM or parent in sys.modules or not hasattr(torch._C, "_rpc_init"):
        setattr(_package(parent), attribute, ours)
    return ours


def _package(name: str) -> ModuleType:
    """One of torch's, or an empty one if it has gone with torch's RPC."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        return _replace(name, ModuleType(name), {})


def _is_from(value: Any, package: str) -> bool:
    module = getattr(value, "__module__", None) or ""
    return module.partition(".")[0] == package and module != "torch.futures"


def _rebind(replaced: dict[int, tuple[Any, Any]]) -> None:
    modules = [*sys.modules.values(), *(old for old, _ in replaced.values())]
    # Any other way to its names would wake a lazy module.
    scopes = [
        ModuleType.__getattribute__(module, "__dict__")
        for module in modules
        if issubclass(type(module), ModuleType)
    ]
    # In a spawned process, the main module has only a copy of the names that its functions see.
    main = vars(sys.modules["__main__"]).values()
    scopes += [value.__globals__ for value in main if type(value) is FunctionType]
    for names in scopes:
        for name, value in list(names.items()):
            if id(value) in replaced:
                names[name] = replaced[id(value)][1]


class _Installation:
    def __reduce__(self) -> tuple[Any, tuple[()]]:
        return _install_again, ()


def _install_again() -> _Installation:
    install()
    return _Installation()
