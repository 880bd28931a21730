"""Leading a backward pass over all the workers that it reaches."""

import itertools
import queue
from collections.abc import Iterable
from typing import Any

import torch

from .. import _agent, _futures
from . import _graph
from ._pass import Origin, Pass, PassId

_numbers = itertools.count()


def backward(context_id: int, roots: Iterable[Any], retain_graph: bool = False) -> None:
    """Computes the gradients of scalars on every worker, and adds them to those in the context.

    It returns once all workers have finished. No `grad` attribute is changed.
    """
    graph, roots, native = _graph.find(context_id), _checked(roots), _agent.native
    own, rank = native.worker(None)
    pass_id = rank << 48 | next(_numbers)
    local = graph.passes[pass_id] = Pass(graph, pass_id, retain_graph)

    others: set[str] = set()
    found = local.explore_roots(roots)
    while found:
        by_sender: dict[str, list[tuple[int, int]]] = {}
        for sender, number, index in found:
            by_sender.setdefault(sender, []).append((number, index))
        found = local.explore_sent(by_sender.pop(own, []))
        for sender, sent in by_sender.items():
            found += native.ask(sender, _explore, (context_id, pass_id, retain_graph, sent))
        others |= by_sender.keys()

    futures = [
        _futures.start(native.order, [], worker, _run, (context_id, pass_id)) for worker in others
    ]
    if failure := local.run() or _first_failure(futures):
        raise RuntimeError(failure)


def _first_failure(futures: list[Any]) -> str | None:
    """It waits for no other then, as that may be waiting for the failed one in an all-reduce."""
    ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
    if len(futures) == 1:
        ended.put(futures[0])
    else:
        for future in futures:
            future.add_done_callback(ended.put)
    return next(filter(None, (ended.get().wait() for _ in futures)), None)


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
    context_id: int, pass_id: PassId, retain_graph: bool, sent: list[tuple[int, int]]
) -> list[Origin]:
    graph = _graph.find(context_id)
    if pass_id not in graph.passes:
        graph.passes[pass_id] = Pass(graph, pass_id, retain_graph)
    return graph.passes[pass_id].explore_sent(sent)


def _run(context_id: int, pass_id: PassId) -> str | None:
    return _graph.find(context_id).passes[pass_id].run()


def run_unordered(context_id: int, pass_id: PassId) -> None:
    """For a pass whose gradients are claimed, and whose leader's order has not come."""
    if _agent.is_set() and (graph := _graph.find_if_alive(context_id)):
        graph.passes[pass_id].run()
