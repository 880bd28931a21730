"""What one worker keeps for one context."""

import itertools
import threading
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import _agent

if TYPE_CHECKING:
    from ._pass import Pass


# A sent tensor: its message's number, and its index in that.
Place = tuple[int, int]


class Sent(NamedTuple):
    """A message that has left with tensors that require gradients."""

    # For each, the output of its node, which holds its graph and none of its data.
    tokens: list[Any]
    receiver: str
    is_reply: bool


class Graph:
    def __init__(self, context_id: int) -> None:
        self.id = context_id
        self.worker = _agent.native.worker(None)[0]
        # Numbers the messages, sent and received alike, in the order that this worker saw them.
        self.clock = itertools.count()
        self.sent: dict[int, Sent] = {}
        # By worker: the number of the last request to it, until a message comes from there.
        self.requests: dict[str, int] = {}
        # By a received message's sender and number: the request that it probably answers.
        self.causes: dict[tuple[str, int], int] = {}
        # Until a guess has been wrong.
        self.may_guess = True
        # By the id of each received parameter: it, its message and its place there.
        self.parameters: dict[int, tuple[Any, Any, int]] = {}
        self.passes: dict[int, Pass] = {}
        self.gradients: dict[Any, Any] = {}
        self.lock = threading.Lock()

    def for_pass(self) -> "Graph":
        """A view without the passes, so that no cycle outlives the context."""
        view = Graph.__new__(Graph)
        vars(view).update(vars(self), passes={})
        return view

    def guess_arguments(self, sender: str, number: int) -> list[Place]:
        """The sent tensors that a received message probably depends on. It gives them once."""
        request = self.causes.pop((sender, number), None)
        if request is None or not self.may_guess:
            return []
        return [(request, index) for index in range(len(self.sent[request].tokens))]

    def _context_id(self) -> int:
        return self.id

    def _known_worker_ids(self) -> set[int]:
        return {_agent.native.worker(peer)[1] for peer in _agent.native.contexts.peers(self.id)}


def find(context_id: int) -> Graph:
    if context_id < 0 or (graph := find_if_alive(context_id)) is None:
        raise RuntimeError(f"Could not find autograd context with id: {context_id}")
    return graph


def find_if_alive(context_id: int) -> Graph | None:
    graph: Graph | None = _agent.native.contexts.graph(context_id, Graph)
    return graph


def release(next_id: int, still_open: list[int], informant: str | None) -> None:
    """Acts on a creator's news, and passes it on to whomever the ended contexts have touched."""
    native = _agent.native
    own = native.worker(None)[0]
    for peer in native.contexts.release(next_id, still_open) - {informant, own}:
        native.tell(peer, release, (next_id, still_open, own))
