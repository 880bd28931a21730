"""Gradients through calls, with the API of `torch.distributed.autograd`.

Inside a context, each message with tensors that require gradients is recorded at both ends
(`_boundary`). `backward` finds the messages that its roots depend on (`_backward`), and then each
worker runs its part of the graph in one call to torch's engine (`_pass`).
"""

from typing import Any

from .. import _agent, _native
from . import _graph
from ._backward import backward
from ._graph import Graph as DistAutogradContext
from ._graph import find as _retrieve_context
from ._pass import running as _running

__all__ = [
    "DistAutogradContext",
    "_retrieve_context",
    "backward",
    "context",
    "get_gradients",
    "is_available",
]


class context:
    """Records the calls that this thread makes inside it, and keeps their gradients.

    It gives the id that `backward` and `get_gradients` take. Leaving it frees it on every worker.
    """

    def __enter__(self) -> int:
        self.autograd_context = _new_context()
        return self.autograd_context.id

    def __exit__(self, *exception: object) -> None:
        _release_context(self.autograd_context.id)
        del self.autograd_context


def get_gradients(context_id: int) -> dict[Any, Any]:
    """This worker's leaves, and the gradients that they have got in the context."""
    return _graph.find(context_id).gradients.copy()


def is_available() -> bool:
    """Always true."""
    return True


def _new_context() -> DistAutogradContext:
    if _native.current_context() is not None:
        raise RuntimeError("Already have an autograd context id for this thread.")
    graph = _graph.find(_agent.native.contexts.open())
    _native.set_current_context(graph.id)
    return graph


def _release_context(context_id: int) -> None:
    if _native.current_context() == context_id:
        _native.set_current_context(None)
    if _agent.is_set():
        _graph.release(*_agent.native.contexts.close(context_id), None)


def _current_context() -> DistAutogradContext:
    context_id = _native.current_context()
    if context_id is None:
        raise RuntimeError("Current thread doesn't have a valid autograd context.")
    return _graph.find(context_id)


def _is_valid_context(context_id: int) -> None:
    _graph.find(context_id)


def _get_max_id() -> int:
    return (_agent.native.worker(None)[1] + 1 << 48) - 1


def _get_debug_info() -> dict[str, str]:
    return {
        "num_autograd_contexts": str(len(_agent.native.contexts)),
        "num_current_backward_passes": str(len(_running)),
    }
