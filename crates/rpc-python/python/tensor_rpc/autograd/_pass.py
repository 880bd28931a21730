"""One worker's part of one backward pass.

All of it runs in one call to torch's engine, on one thread, so each node runs once and hooks see
whole gradients. A sending node blocks until its receiver has the gradients. That cannot deadlock:
the engine runs every other ready node first, and sending nodes from the latest to the earliest. So
by then this worker has passed on the gradients of all that it received later.
"""

import functools
import threading
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _agent, _cuda
from .._native import Deferred
from . import _boundary, _ddp, _gradients
from ._boundary import ANCHOR, NOTHING, Receive, Received
from ._graph import Graph, Place

# Its leader's rank, and below that a number.
PassId = int
# A message's gradients by index, or why there will be none.
Outcome = dict[int, Any] | str
# A tensor's sender, its message's number there, and its index in that.
Origin = tuple[str, int, int]

running: set["Pass"] = set()

_RECEIVE = Receive._backward_cls


class ForeignGraph(RuntimeError):
    """The graph goes on in another context, or in one that its worker no longer has."""


class _Upstream(RuntimeError):
    """Another worker's failure, which is passed on as it is."""


@dataclass
class _Gathering:
    """A received message's gradients, by index."""

    missing: set[int] = field(default_factory=set)
    gradients: dict[int, Any] = field(default_factory=dict)
    # Where the GPUs' streams were as each came.
    marks: list[Any] = field(default_factory=list)


class Pass:
    def __init__(self, graph: Graph, pass_id: PassId, retain_graph: bool) -> None:
        self._graph: Any = graph.for_pass()
        self._id, self._retain_graph = pass_id, retain_graph
        self._outputs: list[Any] = []
        self._seeds: list[Any] = []
        self._nodes: set[Any] = set()
        # Each leaf, and the node that would add to its `grad`.
        self._leaves: dict[Any, Any] = {}
        # The received messages whose gradients are not yet whole.
        self._open: dict[Received, _Gathering] = {}
        # All that have been reached. Once the pass runs, the latest is last.
        self._received: list[Received] = []
        # By number: the sent messages that have been reached, the claims to their gradients, and
        # those gradients that have come and that their nodes have yet to take.
        self._sent: set[int] = set()
        self._claims: dict[int, Deferred] = {}
        self._fetched: dict[int, dict[int, Any]] = {}
        self._parameters: list[tuple[Any, Received, int]] = []

        self._desk = _agent.native.open_desk((graph.id, pass_id))
        self._has_computed, self._has_ended = threading.Event(), threading.Event()
        self._failure: str | None = None

    def explore_roots(self, roots: list[Any]) -> list[Origin]:
        """Adds all that these depend on. Gives the received tensors that are new among that."""
        self._seeds += map(torch.ones_like, roots)
        return self._explore(roots)

    def explore_sent(self, tensors: list[Place]) -> list[Origin]:
        """As `explore_roots`, for sent tensors."""
        self._sent.update(number for number, _ in tensors)
        self._seeds += [NOTHING] * len(tensors)
        return self._explore([self._graph.sent[number].tokens[index] for number, index in tensors])

    def _explore(self, outputs: list[Any]) -> list[Origin]:
        self._outputs += outputs
        found: list[Origin] = []
        nodes = self._nodes
        stack = [(output.grad_fn, output.output_nr) for output in outputs]
        while stack:
            node, output = stack.pop()
            if type(node) is _RECEIVE:
                nodes.add(node)
                self._expect(node.message, node.indices[output], found)
            elif node is not None and node not in nodes:
                nodes.add(node)
                if edges := node.next_functions:
                    stack += edges
                elif (leaf := getattr(node, "variable", None)) is not None and leaf.requires_grad:
                    self._leaves[leaf] = node
                    if entry := self._graph.parameters.get(id(leaf)):
                        self._parameters.append(entry)
                        self._expect(entry[1], entry[2], found)
        return found

    def _expect(self, message: Received, index: int, found: list[Origin]) -> None:
        if message.context_id != self._graph.id:
            raise ForeignGraph(
                f"this graph has a tensor that came from {message.sender!r} in the autograd "
                f"context {message.context_id}, and this is {self._graph.id}: detach() it, or "
                "fetch it again"
            )
        if message not in self._open:
            self._open[message] = _Gathering()
            self._received.append(message)
        if index not in (missing := self._open[message].missing):
            missing.add(index)
            found.append((message.sender, message.number, index))

    def run(self, others_failure: Callable[[], str | None] = lambda: None) -> str | None:
        """Runs the pass, or waits for the thread that does. Gives why it failed, if it did.

        It asks `others_failure` before an all-reduce, which a replica that has failed never joins.
        """
        if self._desk.start():
            self._run_here(others_failure)
        self._has_ended.wait()
        return self._failure

    def await_engine(self) -> str | None:
        """As `run`, but it waits only until all that is left is to add and reduce the gradients."""
        if not self._has_computed.wait(1):
            # The order to run may have been lost with a link.
            threading.Thread(target=self.run, daemon=True).start()
            self._has_computed.wait()
        return self._failure

    def _run_here(self, others_failure: Callable[[], str | None]) -> None:
        outer = getattr(_boundary.running, "current", None)
        _boundary.running.current = self
        running.add(self)
        try:
            gradients = self._run_engine()
            self._has_computed.set()
            replicas = _ddp.find(gradients)
            if replicas and (failure := others_failure()):
                raise _Upstream(failure)
            _gradients.add(self._graph, self._leaves, gradients, replicas)
        except _Upstream as error:
            self._failure = str(error)
        except BaseException as error:
            rank = _agent.native.worker(None)[1] if _agent.is_set() else "?"
            self._failure = f"Error on Node {rank}: {error}\n{traceback.format_exc()}"
            if not isinstance(error, Exception):
                raise
        finally:
            running.discard(self)
            _boundary.running.current = outer
            self._end()

    def _run_engine(self) -> dict[Any, Any]:
        """Gives the gradients of the leaves that have any."""
        leaves = list(self._leaves)
        self._claim_gradients()
        self._put_sending_nodes_last()
        self._received.sort(key=lambda message: message.time)
        hooks = [
            parameter.register_hook(functools.partial(self._offer_one, message, index))
            for parameter, message, index in self._parameters
        ]
        try:
            with torch.autograd.set_multithreading_enabled(False):
                *gradients, _ = torch.autograd.grad(
                    self._outputs,
                    [*leaves, ANCHOR],
                    self._seeds,
                    retain_graph=self._retain_graph,
                    allow_unused=True,
                )
        finally:
            for hook in hooks:
                hook.remove()
        self._close_after(-1)
        pairs = zip(leaves, gradients, strict=True)
        return {leaf: gradient for leaf, gradient in pairs if gradient is not None}

    def _claim_gradients(self) -> None:
        native, graph = _agent.native, self._graph
        for number in sorted(self._sent, reverse=True):
            _, receiver, is_reply = graph.sent[number]
            self._claims[number] = native.claim(receiver, (graph.id, self._id), number, is_reply)

    def _put_sending_nodes_last(self) -> None:
        above = next(self._graph.clock)
        for node in self._nodes:
            if node._sequence_nr() <= above and type(node) is not _boundary.Send._backward_cls:
                node._set_sequence_nr(above)

    def _end(self) -> None:
        self._desk.end(self._failure or "the pass has ended with no such gradients")
        self._graph, self._outputs, self._seeds, self._nodes = None, [], [], set()
        self._open, self._received, self._parameters, self._leaves = {}, [], [], {}
        self._claims, self._fetched = {}, {}
        self._has_computed.set()
        self._has_ended.set()

    def fetch(self, number: int, index: int) -> Any:
        """For a sending node: waits for its gradient."""
        if number not in self._fetched:
            self._close_after(number)
            outcome: Outcome = self._claims.pop(number).wait()
            if isinstance(outcome, str):
                raise _Upstream(outcome)
            self._fetched[number] = outcome
        return self._fetched[number].pop(index, None)

    def offer(self, message: Received, gradients: Iterable[tuple[int, Any]]) -> None:
        """For a receiving node: these are some of its message's gradients, by index."""
        if (gathering := self._open.get(message)) is None:
            raise RuntimeError("torch's engine has run its nodes in an order that is not foreseen")
        for index, gradient in gradients:
            if index in gathering.missing:
                gathering.missing.remove(index)
                gathering.gradients[index] = gradient
        if _agent.devices:
            gathering.marks += _cuda.mark()
        if not gathering.missing:
            self._close(message)

    def _offer_one(self, message: Received, index: int, gradient: Any) -> None:
        # Other passes may be using the parameter too.
        if getattr(_boundary.running, "current", None) is self:
            self.offer(message, [(index, gradient)])

    def _close_after(self, time: int) -> None:
        """What these messages lack by now, they never get."""
        while self._received and self._received[-1].time > time:
            if (message := self._received.pop()) in self._open:
                self._close(message)

    def _close(self, message: Received) -> None:
        gathering = self._open.pop(message)
        self._desk.offer((message.sender, message.number), gathering.gradients, gathering.marks)
