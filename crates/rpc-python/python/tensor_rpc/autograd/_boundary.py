"""The nodes at which a graph leaves one worker and enters another."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .. import _agent
from .._names import name_or_self, resolve
from .._tensors import is_recorded
from . import _graph

# A message's context, sender and number there, and for each of its tensors the place in the table.
# A parameter also has its class.
Record = tuple[int, str, int, list[tuple[int, Any]]]

# Every receiving node has this as its input, so that asking for its gradient runs them all.
ANCHOR = torch.empty(0, requires_grad=True)

# Its `current` is the pass that this thread runs.
running = threading.local()


class Received(NamedTuple):
    """A message that has come with tensors that require gradients."""

    context_id: int
    sender: str
    # By the sender's clock, and by this worker's.
    number: int
    time: int


def _current_pass() -> Any:
    if (current := getattr(running, "current", None)) is None:
        raise RuntimeError(
            "this graph has a tensor that came in a call, so its backward pass needs "
            "torch.distributed.autograd.backward(context_id, roots); or detach() that tensor"
        )
    return current


class Send(torch.autograd.Function):
    """One for each tensor, so that the graph of an unused one is left alone."""

    @staticmethod
    def forward(ctx: Any, number: int, index: int, tensor: Any) -> Any:
        ctx.number, ctx.index = number, index
        return torch.empty(0, dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return None, None, _current_pass().fetch(ctx.number, ctx.index)


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Any, message: Received, tensors: dict[int, Any]) -> Any:
        # Since they were no inputs, they can be changed in place.
        ctx.set_materialize_grads(False)
        ctx.message, ctx.indices = message, list(tensors)
        return tuple(tensors.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        _current_pass().offer(ctx.message, zip(ctx.indices, gradients, strict=True))
        return None, None, None


def record_sent(table: list[Any], context_id: int, receiver: str, is_reply: bool) -> Record | None:
    """Records the tensors of a table that require gradients, and detaches them there."""
    places = [place for place, entry in enumerate(table) if is_recorded(entry)]
    if not places:
        return None
    tensors: Sequence[Any] = [table[place] for place in places]
    for place, tensor in zip(places, tensors, strict=True):
        table[place] = tensor.detach()
    number = -1
    if graph := _graph.find_if_alive(context_id):
        number = next(graph.clock)
        with torch.enable_grad():
            tokens = [Send.apply(number, *entry) for entry in enumerate(tensors)]
        for token in tokens:
            # Of the nodes that are ready, the engine takes the one with the highest number.
            token.grad_fn._set_sequence_nr(number)
        graph.sent[number] = _graph.Sent(tokens, receiver, is_reply)
    entries = [
        (place, name_or_self(type(it)) if issubclass(type(it), torch.nn.Parameter) else None)
        for place, it in zip(places, tensors, strict=True)
    ]
    return context_id, _agent.native.worker(None)[0], number, entries


def record_received(table: list[Any], record: Record) -> None:
    """Joins the tensors of a table to the sender's graph.

    A parameter stays a leaf, since programs rely on that, and is known by its identity.
    """
    context_id, sender, number, entries = record
    graph = _graph.find_if_alive(context_id) if number >= 0 else None
    time = next(graph.clock) if graph else -1
    message = Received(context_id, sender, number, time)
    others = {}
    for index, (place, class_) in enumerate(entries):
        if class_ is not None:
            class_ = resolve(class_) if isinstance(class_, str) else class_
            table[place] = parameter = torch.Tensor._make_subclass(class_, table[place], True)
            if graph:
                graph.parameters[id(parameter)] = parameter, message, index
        elif graph:
            others[index] = table[place]
        else:
            table[place].requires_grad_()
    if others:
        with torch.enable_grad():
            joined = Receive.apply(ANCHOR, message, others)
        for index, tensor in zip(others, joined, strict=True):
            table[entries[index][0]] = tensor
