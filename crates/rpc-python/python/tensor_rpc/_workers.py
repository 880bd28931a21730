"""How workers are named."""

import operator
from dataclasses import dataclass

from . import _native


@dataclass(frozen=True, repr=False)
class WorkerInfo:
    """A worker's name and rank."""

    name: str
    id: int

    def __post_init__(self) -> None:
        operator.index(self.id)
        check_name(self.name)

    def __repr__(self) -> str:
        return f"WorkerInfo(id={self.id}, name={self.name})"


def check_name(name: str) -> None:
    if not _native.check_name(name):
        raise RuntimeError(
            "Worker name must match ^[A-Za-z0-9-_:]*$, and must be non-empty and shorter than "
            f"128 chars, but got {name!r}"
        )
