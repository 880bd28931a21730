"""Leading a backward pass over all the workers that it reaches."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch

from .. import _agent, _native
from .._exceptions import LinkBrokenError, PeerDeadError, PeerLeftError
from . import _graph
from ._graph import Graph, Place
from ._pass import ForeignGraph, Origin, Pass, PassId

_numbers = itertools.count()


def backward(context_id: int, roots: Iterable[Any], retain_graph: bool = False) -> None:
    """Computes the gradients of scalars on every worker, and adds them to those in the context.

    It returns once all workers have finished. No `grad` attribute is changed.
    """
    graph, roots = _graph.find(context_id), _checked(roots)
    while not (plan := _plan(graph, roots, retain_graph)):
        graph.may_guess = False
    pass_id, others = plan

    orders = [_agent.native.order(worker, _run, (context_id, pass_id)) for worker in others]

    def others_failure() -> str | None:
        questions = [_agent.native.order(it, _await_engine, (context_id, pass_id)) for it in others]
        failure: str | None = _native.first_result(questions)
        return failure

    # After one failure it waits for no other, which may be waiting for that one in an all-reduce.
    if failure := graph.passes[pass_id].run(others_failure) or _native.first_result(orders):
        raise RuntimeError(failure)


def _plan(graph: Graph, roots: list[Any], retain_graph: bool) -> tuple[PassId, set[str]] | None:
    """Has each worker find its part of a new pass. Gives the pass, and the other workers in it.

    A chain would take one round of calls for each stage. So it guesses that a result depends on its
    call's arguments. If the workers then find each of those, the roots do depend on them all, since
    a graph has no cycle. If not, it gives `None`, and that pass never runs.
    """
    native = _agent.native
    own, rank = native.worker(None)
    pass_id = rank << 48 | next(_numbers)
    local = Pass(graph, pass_id, retain_graph)
    others: set[str] = set()
    unproven: set[Place] = set()
    found = local.explore_roots(roots)
    try:
        # The list grows as it is read.
        for sender, number, _ in found:
            if arguments := graph.guess_arguments(sender, number):
                unproven.update(arguments)
                found += local.explore_sent(arguments)
        while found:
            by_sender: dict[str, list[Place]] = {}
            for sender, number, index in found:
                by_sender.setdefault(sender, []).append((number, index))
            here = by_sender.pop(own, [])
            questions = [
                native.order(sender, _explore, (graph.id, pass_id, retain_graph, sent))
                for sender, sent in by_sender.items()
            ]
            found = local.explore_sent([place for place in here if place not in unproven])
            unproven.difference_update(here)
            others |= by_sender.keys()
            for question in questions:
                found += question.wait()
    except (ForeignGraph, LinkBrokenError, PeerDeadError, PeerLeftError):
        if not unproven:
            raise
    if unproven:
        return None
    graph.passes[pass_id] = local
    return pass_id, others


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
    context_id: int, pass_id: PassId, retain_graph: bool, sent: list[Place]
) -> list[Origin]:
    if (graph := _graph.find_if_alive(context_id)) is None:
        raise ForeignGraph(f"Could not find autograd context with id: {context_id}")
    if pass_id not in graph.passes:
        graph.passes[pass_id] = Pass(graph, pass_id, retain_graph)
    return graph.passes[pass_id].explore_sent(sent)


def _run(context_id: int, pass_id: PassId) -> str | None:
    return _graph.find(context_id).passes[pass_id].run()


def _await_engine(context_id: int, pass_id: PassId) -> str | None:
    return _graph.find(context_id).passes[pass_id].await_engine()


def run_unordered(context_id: int, pass_id: PassId) -> None:
    """For a pass whose gradients are claimed, and whose leader's order has not come."""
    if _agent.is_set() and (graph := _graph.find_if_alive(context_id)):
        graph.passes[pass_id].run()
