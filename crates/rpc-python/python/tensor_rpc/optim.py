"""An optimizer for parameters that lie on any workers."""

import threading
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from . import _agent, api
from ._rref import PyRRef, RRef
from .autograd import _graph

__all__ = ["DistributedOptimizer"]

# The optimizers of concurrent trainers may have the same parameters.
_lock = threading.Lock()


class DistributedOptimizer:
    """Keeps an `optimizer_class(params, *args, **kwargs)` on each worker that owns parameters."""

    def __init__(
        self, optimizer_class: Any, params_rref: Iterable[PyRRef[Any]], *args: Any, **kwargs: Any
    ) -> None:
        by_owner: dict[str, list[PyRRef[Any]]] = {}
        for rref in params_rref:
            if not isinstance(rref, PyRRef):
                kind = type(rref).__qualname__
                raise TypeError(f"params_rref must hold RRefs, such as RRef(param), not a {kind}")
            by_owner.setdefault(rref.owner_name(), []).append(rref)
        self.remote_optimizers: list[PyRRef[Any]] = _results(
            api.rpc_async(owner, _make, (optimizer_class, rrefs, args, kwargs))
            for owner, rrefs in by_owner.items()
        )

    def step(self, context_id: int) -> None:
        """Steps all workers' optimizers with the gradients in a context, and waits for them."""
        _graph.find(context_id)
        optimizers = self.remote_optimizers
        futures = [it.rpc_async().step(context_id) for it in optimizers if not it.is_owner()]
        try:
            for optimizer in filter(PyRRef.is_owner, optimizers):
                optimizer.local_value().step(context_id)
        finally:
            _results(futures)

    def state_dict(self) -> dict[str, Any]:
        """Each worker's `state_dict` by its name, with all tensors on the CPU."""
        states = _results(it.rpc_async().state_dict() for it in self.remote_optimizers)
        return dict(zip(self._owners(), states, strict=True))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes what `state_dict` gave, for the same parameters on workers of the same names."""
        if set(state_dict) != set(self._owners()):
            raise ValueError(
                f"the state is that of the workers {sorted(state_dict)}, "
                f"and the parameters are on {sorted(self._owners())}"
            )
        _results(
            it.rpc_async().load_state_dict(state_dict[it.owner_name()])
            for it in self.remote_optimizers
        )

    def _owners(self) -> list[str]:
        return [optimizer.owner_name() for optimizer in self.remote_optimizers]


def _results(futures: Iterable[Any]) -> list[Any]:
    """Waits for all, even if some fail."""
    results, errors = [], []
    for future in list(futures):
        try:
            results.append(future.wait())
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[-1]
    return results


def _make(
    class_: Any, rrefs: list[PyRRef[Any]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> RRef[Any]:
    return RRef(_Local([rref.local_value() for rref in rrefs], class_, args, kwargs))


class _Local:
    """One worker's optimizer.

    It works on twins that share the parameters' memory and nothing else. So it changes no `grad`,
    and its step does not void the graphs that other trainers have yet to run backward.
    """

    def __init__(
        self, parameters: list[Any], class_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._twins = {parameter: _twin(parameter) for parameter in parameters}
        self.optim = class_(list(self._twins.values()), *args, **kwargs)

    def step(self, context_id: int) -> None:
        graph = _graph.find_if_alive(context_id)
        gradients = graph.gradients if graph else {}
        with _lock:
            try:
                for parameter, twin in self._twins.items():
                    # The parameter may have been moved, or converted.
                    twin.data = parameter.data
                    twin.grad = gradients.get(parameter)
                self.optim.step()
                # With no other trainer about, a graph from before the step is an error as usual.
                stepped = [parameter for parameter in self._twins if parameter in gradients]
                _agent.native.contexts.call_if_alone(torch._C._increment_version, stepped)
            finally:
                for parameter, twin in self._twins.items():
                    twin.grad = None
                    # Some optimizers replace the data, where most change it in place.
                    if twin.layout is torch.strided and twin.data_ptr() != parameter.data_ptr():
                        parameter.data = twin.data
            self._finish()

    def state_dict(self) -> Any:
        with _lock:
            state = self.optim.state_dict()
            return tree_map_only(torch.Tensor, lambda it: it.to("cpu", copy=True), state)

    def load_state_dict(self, state: Any) -> None:
        with _lock:
            self.optim.load_state_dict(state)
            self._finish()

    def _finish(self) -> None:
        """The next handler runs on other streams."""
        for device in {twin.device for twin in self._twins.values() if twin.is_cuda}:
            torch.cuda.current_stream(device).synchronize()


def _twin(parameter: Any) -> Any:
    if not isinstance(parameter, torch.Tensor) or not parameter.is_leaf:
        raise ValueError("can't optimize a non-leaf Tensor, or anything but a Tensor")
    twin = torch.nn.Parameter(parameter.data, parameter.requires_grad)
    vars(twin).update(vars(parameter))
    return twin
