"""DistributedDataParallel under distributed autograd.

Its reducer acts only when a gradient is added to a `grad` attribute. So its parameters' gradients
are added there for a moment, and read back once they have been reduced.
"""

import functools
import gc
import itertools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

# Modules and their parameters, in the order in which they are reduced.
Replicas = list[tuple[Any, list[Any]]]

# Each module's place in the order of making, or -1 if that is not known, and its lock.
_modules: weakref.WeakKeyDictionary[Any, tuple[int, Any]] = weakref.WeakKeyDictionary()
_places = itertools.count()


def _watch() -> None:
    """Finds the modules that there are, and all that are made from now on."""

    def noting(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            _modules.setdefault(self, (next(_places), threading.Lock()))

        return wrapper

    for name in ("__init__", "__setstate__"):
        setattr(DistributedDataParallel, name, noting(getattr(DistributedDataParallel, name)))
    # There is none without a process group, and the search takes a while.
    if torch.distributed.is_initialized():
        for module in gc.get_objects():
            if issubclass(type(module), DistributedDataParallel):
                _modules.setdefault(module, (-1, threading.Lock()))


if torch.distributed.is_available():
    _watch()


def find(new: dict[Any, Any]) -> Replicas:
    """The modules that have any of these leaves."""
    if not _modules:
        return []
    leaves, involved = set(map(id, new)), {}
    for reference in _modules.keyrefs():
        if (module := reference()) is not None and hasattr(module, "reducer"):
            parameters = [it for it in module._module_parameters if it.requires_grad]
            if not leaves.isdisjoint(map(id, parameters)):
                # The same on every replica, since making a module is a collective of its group.
                order = module.process_group.group_name, _modules[module][0]
                if order in involved:
                    raise RuntimeError(
                        "two DDP modules were made before tensor_rpc was imported, so their "
                        "replicas cannot agree which to reduce first: import it earlier"
                    )
                involved[order] = module, parameters
    return [replica for _, replica in sorted(involved.items())]


def reduce(replicas: Replicas, new: dict[Any, Any], total: dict[Any, Any]) -> None:
    """Moves the gradients of their parameters from `new` into `total`, where they are reduced."""
    for module, parameters in replicas:
        if module.static_graph:
            raise RuntimeError("DDP cannot have static_graph=True under distributed autograd")
        with _modules[module][1]:
            _replay(parameters, {it: new.pop(it) for it in parameters if it in new}, total)


def _replay(parameters: list[Any], gradients: dict[Any, Any], total: dict[Any, Any]) -> None:
    saved = [(it, it.grad, dict(it._backward_hooks or ())) for it in parameters]
    try:
        for parameter, _, hooks in saved:
            parameter.grad = total[parameter].clone() if parameter in total else None
            # They have seen these gradients already.
            if hooks:
                parameter._backward_hooks.clear()
        torch.autograd.backward(list(gradients), list(gradients.values()))
        # A gradient may be a view of a bucket, which the next pass overwrites.
        total.update({it: it.grad.clone() for it in parameters if it.grad is not None})
    finally:
        for parameter, gradient, hooks in saved:
            parameter.grad = gradient
            if hooks:
                parameter._backward_hooks.update(hooks)
