"""Counts for tests and debugging, under PyTorch's names."""

from . import _agent
from ._torch import torch


def _rref_context_get_debug_info() -> dict[str, str]:
    shared, foreign, in_transit, _ = _agent.native.reference_counts()
    return {
        "num_owner_rrefs": str(shared),
        "num_forks": str(foreign),
        "num_pending_users": str(in_transit),
        "num_pending_futures": str(_agent.native.open_futures),
    }


def _get_debug_info() -> dict[str, str]:
    info = _rref_context_get_debug_info() | _agent.get_current().get_debug_info()
    if torch is not None:
        from . import autograd

        info |= autograd._get_debug_info()
    return info
