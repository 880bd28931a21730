"""The nodes at which a graph leaves one worker and enters another."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Parameter

from .._names import name_or_self, resolve
from .._tensors import is_recorded, reach
from . import _graph

# A message's context, sender and number there. That is negative if the context had ended.
Stamp = tuple[int, str, int]
# For a pickle: its stamp, and for each of its tensors the place in the table. A parameter also has
# its class.
Record = tuple[Stamp, list[tuple[int, Any]]]

# Every receiving node has this as its input, so that asking for its gradient runs them all.
ANCHOR = torch.empty(0, requires_grad=True)
# What a sending node gives, and its gradient.
NOTHING = torch.empty(0, dtype=torch.float32, device="cpu")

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
    def forward(ctx: Any, place: tuple[int, int], tensor: Any) -> Any:
        ctx.place = place
        return NOTHING.detach()

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return None, _current_pass().fetch(*ctx.place)


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, anchor: Any, message: Received, indices: Sequence[int], tensors: Any
    ) -> Any:
        # Since they were no inputs, they can be changed in place.
        ctx.set_materialize_grads(False)
        ctx.message, ctx.indices = message, indices
        return tensors if len(tensors) == 1 else _with_aliases_frozen(tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        _current_pass().offer(ctx.message, zip(ctx.indices, gradients, strict=True))
        return None, None, None, None


def _with_aliases_frozen(tensors: tuple[Any, ...]) -> tuple[Any, ...]:
    """Tensors that overlap share no history here, so a change of one would falsify the other's.

    They become views, since torch refuses to change a view that such a node has made.
    """
    spans = sorted(
        (tensor.data_ptr(), index, reach(tensor) * tensor.element_size())
        for index, tensor in enumerate(tensors)
        if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel()
    )
    aliases: set[int] = set()
    furthest = 0, 0
    for start, index, size in spans:
        if start < furthest[0]:
            aliases.update((index, furthest[1]))
        furthest = max(furthest, (start + size, index))
    return tuple(it.view_as(it) if index in aliases else it for index, it in enumerate(tensors))


def leave(tensors: Sequence[Any], context_id: int, receiver: str, is_reply: bool) -> Stamp:
    """Records the tensors of a message that require gradients."""
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return leave(tensors, context_id, receiver, is_reply)
    if (graph := _graph.find_if_alive(context_id)) is None:
        return context_id, "", -1
    number, tokens = next(graph.clock), []
    for index, tensor in enumerate(tensors):
        tokens.append(token := Send.apply((number, index), tensor))
        # Of the nodes that are ready, the engine takes the one with the highest number.
        token.grad_fn._set_sequence_nr(number)
    graph.sent[number] = _graph.Sent(tokens, receiver, is_reply)
    if not is_reply:
        graph.requests[receiver] = number
    return context_id, graph.worker, number


def enter(tensors: tuple[Any, ...], stamp: Stamp) -> Any:
    """Joins the tensors of a message to the sender's graph."""
    return _join(tensors, range(len(tensors)), _arrival(stamp)[1])


def _arrival(stamp: Stamp) -> tuple[_graph.Graph, Received] | tuple[None, None]:
    if stamp[2] < 0 or (graph := _graph.find_if_alive(stamp[0])) is None:
        return None, None
    if (request := graph.requests.pop(stamp[1], None)) is not None:
        graph.causes[stamp[1], stamp[2]] = request
    return graph, Received(*stamp, next(graph.clock))


def _join(tensors: tuple[Any, ...], indices: Sequence[int], message: Received | None) -> Any:
    if message is None:
        return tuple(tensor.requires_grad_() for tensor in tensors)
    if not torch.is_grad_enabled():
        with torch.enable_grad():
            return _join(tensors, indices, message)
    return Receive.apply(ANCHOR, message, indices, tensors)


def record_sent(table: list[Any], context_id: int, receiver: str, is_reply: bool) -> Record | None:
    """As `leave`, for the table of a pickle. It detaches the tensors there."""
    tensors = {place: entry for place, entry in enumerate(table) if is_recorded(entry)}
    if not tensors:
        return None
    entries = []
    for place, tensor in tensors.items():
        table[place], class_ = tensor.detach(), type(tensor)
        entries.append((place, name_or_self(class_) if issubclass(class_, Parameter) else None))
    return leave(list(tensors.values()), context_id, receiver, is_reply), entries


def record_received(table: list[Any], record: Record) -> None:
    """As `enter`, for the table of a pickle.

    A parameter stays a leaf, since programs rely on that, and is known by its identity.
    """
    stamp, entries = record
    graph, message = _arrival(stamp)
    others = {}
    for index, (place, class_) in enumerate(entries):
        if class_ is None:
            others[index] = place
            continue
        class_ = resolve(class_) if isinstance(class_, str) else class_
        table[place] = parameter = torch.Tensor._make_subclass(class_, table[place], True)
        if graph:
            graph.parameters[id(parameter)] = parameter, message, index
    if others:
        joined = _join(tuple(table[place] for place in others.values()), list(others), message)
        for place, tensor in zip(others.values(), joined, strict=True):
            table[place] = tensor
