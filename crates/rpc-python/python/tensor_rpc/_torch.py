"""Torch, if it is installed, and the pieces of it that the native module uses."""

import importlib
import importlib.util
from typing import Any

torch: Any = importlib.import_module("torch") if importlib.util.find_spec("torch") else None
Tensor: Any = torch and torch.Tensor
# Without torch, these two do nothing.
set_grad_enabled = torch._C._set_grad_enabled if torch else bool
is_inference_mode_enabled = torch.is_inference_mode_enabled if torch else bool

# By rpc-core's names.
_NAMES = {
    "bool": "bool",
    **{f"u{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"c{bits}": f"complex{bits}" for bits in (32, 64, 128)},
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e4m3fnuz": "float8_e4m3fnuz",
    "f8e5m2fnuz": "float8_e5m2fnuz",
    "f8e8m0": "float8_e8m0fnu",
}
_DTYPES = {ours: getattr(torch, theirs, None) for ours, theirs in _NAMES.items()}
PLAIN_DTYPES = frozenset(_DTYPES.values())


def view_of(storage: Any, dtype: str, offset: int, shape: Any, strides: Any) -> Any:
    """A tensor over the memory of the tensor `storage`."""
    view = torch.empty(0, dtype=_DTYPES[dtype], device=storage.device)
    return view.set_(storage.untyped_storage(), offset, shape, strides)


def with_grad(tensor: Any) -> Any:
    tensor.requires_grad = True
    return tensor
