"""The tensors, arrays and references that travel beside a pickle."""

from contextvars import ContextVar
from typing import Any

# That of the pickle which is being written, and of the one which is being read.
outgoing: ContextVar[list[Any] | None] = ContextVar("outgoing", default=None)
incoming: ContextVar[list[Any]] = ContextVar("incoming")
# Whether distributed autograd records the pickle, and so needs its tensors whole.
is_recorded = ContextVar("is_recorded", default=False)


def set_aside(entry: Any) -> tuple[Any, tuple[int]] | None:
    """The reduction of an entry, unless this pickle is not one of RPC's."""
    table = outgoing.get()
    if table is None:
        return None
    table.append(entry)
    return entry_at, (len(table) - 1,)


def entry_at(index: int) -> Any:
    return incoming.get()[index]
