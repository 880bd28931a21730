"""Adding a pass's gradients to those of its context."""

from typing import Any

import torch

from .. import _agent
from . import _ddp
from ._graph import Graph


def add(graph: Graph, leaves: dict[Any, Any], new: dict[Any, Any], replicas: _ddp.Replicas) -> None:
    """`leaves` has the node that would have added each gradient to a `grad` attribute."""
    with graph.lock, torch.no_grad():
        _ddp.reduce(replicas, new, graph.gradients)
        storages: set[int] = set()
        for leaf, gradient in new.items():
            if (earlier := graph.gradients.get(leaf)) is None:
                graph.gradients[leaf] = _own(leaf, gradient, storages)
            else:
                # Torch adds sparse to dense, and not the other way round.
                graph.gradients[leaf] = (
                    gradient + earlier if earlier.is_sparse else earlier + gradient
                )
    for leaf, gradient in new.items():
        _run_hooks(leaves[leaf], gradient)
    # Handlers on other streams will read them.
    for device in _agent.devices:
        torch.cuda.current_stream(device).synchronize()


def _own(leaf: Any, gradient: Any, storages: set[int]) -> Any:
    """The gradient in a form that can be changed in place, as clipping does.

    The engine may give two leaves the same tensor, or one that repeats a single element.
    """
    if type(gradient) is not torch.Tensor or gradient.layout not in (
        torch.strided,
        torch.sparse_coo,
    ):
        return gradient.clone()
    values = gradient._values() if gradient.is_sparse else gradient
    if gradient.is_sparse or leaf.layout is not torch.strided:
        fits = values.is_contiguous()
    else:
        fits = gradient.stride() == leaf.stride() and 0 not in gradient.stride()
    storage = values.untyped_storage().data_ptr()
    if fits and storage not in storages:
        storages.add(storage)
        return gradient
    if gradient.is_sparse or leaf.layout is not torch.strided:
        return gradient.clone()
    return torch.empty_like(leaf, dtype=gradient.dtype).copy_(gradient)


def _run_hooks(node: Any, gradient: Any) -> None:
    """The engine has not run the leaf's node, so nor has it run the hooks that follow that."""
    probe = node.register_hook(_no_hook)
    hooks = probe.hooks_dict_ref()
    probe.remove()
    for hook in list(hooks.values()):
        hook((), (gradient,))


def _no_hook(inputs: Any, outputs: Any) -> None:
    pass
