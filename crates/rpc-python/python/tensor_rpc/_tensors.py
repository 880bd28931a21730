"""Pickling tensors and arrays: whatever their kind, their elements go into the table."""

import io
from collections.abc import Callable
from typing import Any

from . import _native, _table
from ._torch import torch


def reducers() -> dict[type, Callable[[Any], Any]]:
    if torch is None:
        return {}
    jit = ("ScriptFunction", "RecursiveScriptModule", "TopLevelTracedModule")
    scripts = {getattr(torch.jit, name): _reduce_script for name in jit if hasattr(torch.jit, name)}
    return {torch.Tensor: _reduce, **scripts}


def reduce_array(array: Any) -> Any:
    if _native.is_plain(array):
        return _table.set_aside(array)
    if _native.is_plain(array.T):
        return type(array).transpose, (array.T,)
    if _native.is_plain(array[:0] if array.ndim else array):
        return _table.set_aside(array.copy())
    # From protocol 5 on, the copy of a read-only array would be read-only.
    return array.__reduce_ex__(4)


def is_recorded(value: Any) -> bool:
    """Whether distributed autograd follows it from one worker to the next."""
    is_lazy = torch.nn.parameter.is_lazy
    return isinstance(value, torch.Tensor) and value.requires_grad and not is_lazy(value)


def reduce_recorded(tensor: Any) -> Any:
    """Sets it aside whole. Its attributes stay in the pickle, where they may name other tensors."""
    attributes = None if type(tensor) is torch.Tensor else vars(tensor) or None
    return *(_table.set_aside(tensor) or ()), attributes, None, None, _set_attributes


def _set_attributes(tensor: Any, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)


def _reduce(tensor: Any) -> Any:
    if _native.is_plain(tensor):
        return _table.set_aside(tensor)
    reduction = _reduce_special(tensor.detach())
    if reduction is None:
        return tensor.__reduce_ex__(5)
    return _rebuild, (*reduction, tensor.requires_grad)


def reach(tensor: Any) -> int:
    """How many elements lie from its first to its last, gaps included. It must have some."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum(int(size - 1) * int(stride) for size, stride in steps)


def _reduce_special(tensor: Any) -> tuple[Callable[..., Any], tuple[Any, ...]] | None:
    layout, shape = tensor.layout, None if tensor.is_nested else tuple(tensor.shape)
    if shape is None or tensor.is_quantized or tensor.device.type not in ("cpu", "cuda"):
        return None
    if layout is torch.sparse_coo:
        return _coo, (tensor._indices(), tensor._values(), shape, tensor.is_coalesced())
    by_rows = layout in (torch.sparse_csr, torch.sparse_bsr)
    if by_rows or layout in (torch.sparse_csc, torch.sparse_bsc):
        starts = tensor.crow_indices() if by_rows else tensor.ccol_indices()
        indices = tensor.col_indices() if by_rows else tensor.row_indices()
        return _compressed, (starts, indices, tensor.values(), shape, layout)
    if layout is not torch.strided:
        return None
    room = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
    if tensor.numel() and reach(tensor) > room and not tensor._is_zerotensor():
        raise ValueError("cannot send a tensor whose storage was resized to less, as FSDP does")
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    bits = tensor.resolve_conj().resolve_neg()
    bits = bits.view(integers.get(tensor.element_size(), tensor.dtype))
    # What is left is memory that is misaligned or absent.
    bits = bits if _native.is_plain(bits) else bits.clone()
    return (torch.Tensor.view, (bits, tensor.dtype)) if _native.is_plain(bits) else None


def _rebuild(make: Callable[..., Any], args: tuple[Any, ...], requires_grad: bool) -> Any:
    return make(*args).detach().requires_grad_(requires_grad)


def _coo(indices: Any, values: Any, shape: tuple[int, ...], is_coalesced: bool) -> Any:
    return torch.sparse_coo_tensor(
        indices,
        values,
        shape,
        device=values.device,
        is_coalesced=is_coalesced,
        check_invariants=False,
    )


def _compressed(starts: Any, indices: Any, values: Any, shape: tuple[int, ...], layout: Any) -> Any:
    return torch.sparse_compressed_tensor(
        starts, indices, values, shape, layout=layout, device=values.device, check_invariants=False
    )


def _reduce_script(script: Any) -> Any:
    return _load_script, (script.save_to_buffer(),)


def _load_script(saved: bytes) -> Any:
    return torch.jit.load(io.BytesIO(saved))
