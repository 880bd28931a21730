"""Leading a backward pass over all the workers that it reaches."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from .. import _agent, _futures
from . import _graph
from ._pass import Pass, PassId

_numbers = itertools.count()


def backward(context_id: int, roots: Iterable[Any], retain_graph: bool = False) -> None:
    """Computes the gradients of scalars on every worker, and adds them to those in the context.

    It returns once all workers have finished. No `grad` attribute is changed.
    """
    graph, roots, native = _graph.find(context_id), _checked(roots), _agent.native
    own = native.worker(None)[0]
    pass_id = own, next(_numbers)
    local = graph.passes[pass_id] = Pass(graph, pass_id, retain_graph)

    others: set[str] = set()
    found = local.explore(roots)
    while found:
        numbers: dict[str, list[int]] = {}
        for sender, number in found:
            numbers.setdefault(sender, []).append(number)
        found = local.explore_sent(numbers.pop(own, []))
        for sender, sent in numbers.items():
            found += native.ask(sender, _explore, (context_id, pass_id, retain_graph, sent), False)
        others |= numbers.keys()

    futures = [
        _futures.start(native.order, [], worker, _run, (context_id, pass_id)) for worker in others
    ]
    failures = [local.run()]
    for future in futures:
        try:
            failures.append(future.wait())
        except RuntimeError as error:
            failures.append(str(error))
    if failure := next(filter(None, failures), None):
        raise RuntimeError(failure)


def _checked(roots: Iterable[Any]) -> list[Any]:
    if isinstance(roots, torch.Tensor):
        raise TypeError("roots must be a list of tensors, as in backward(context_id, [loss])")
    roots = list(roots)
    if not roots:
        raise RuntimeError("No tensors provided for gradient computation")
    for root in roots:
        if not isinstance(root, torch.Tensor):
            raise TypeError(f"a root must be a tensor, and one is a {type(root).__qualname__}")
        if not root.requires_grad:
            raise RuntimeError("requires_grad not set on root")
        if root.numel() != 1:
            raise RuntimeError(f"a root of shape {tuple(root.shape)} is not a scalar")
        if root.grad_fn is None:
            raise RuntimeError("a root does not have a valid gradient function: it is a leaf")
    return roots


def _explore(
    context_id: int, pass_id: PassId, retain_graph: bool, numbers: list[int]
) -> list[tuple[str, int]]:
    graph = _graph.find(context_id)
    if pass_id not in graph.passes:
        graph.passes[pass_id] = Pass(graph, pass_id, retain_graph)
    return graph.passes[pass_id].explore_sent(numbers)


def _run(context_id: int, pass_id: PassId) -> str | None:
    return _graph.find(context_id).passes[pass_id].run()
