"""Calls by name, which pass between Python and Rust as plain data and tensors."""

import dataclasses
import numbers
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, overload

from . import _native
from ._serving import invoke
from ._torch import torch

F = TypeVar("F", bound=Callable[..., Any])

_exposed: dict[str, Callable[..., Any]] = {}


@overload
def expose(function: F, /) -> F: ...
@overload
def expose(*, name: str) -> Callable[[F], F]: ...
def expose(function: Any = None, /, *, name: str | None = None) -> Any:
    """Lets workers of any language call a function by its name, or by `name`."""
    if function is None:
        return lambda function: _expose(function, name or function.__name__)
    if not callable(function):
        raise TypeError('write @expose, or @expose(name="...")')
    return _expose(function, name or function.__name__)


def _expose(function: F, name: str) -> F:
    known = _exposed.get(name)
    # A module may be run twice, as the main one is in a spawned process.
    is_taken = known is not None and _origin(known) != _origin(function)
    if is_taken or (known is None and not _native.expose(name)):
        raise ValueError(f'two functions are named "{name}": give one @expose(name="...")')
    _exposed[name] = function
    return function


def _origin(function: Any) -> object:
    code = getattr(function, "__code__", None)
    return (code.co_filename, function.__qualname__) if code else function


def run(name: str, args: Any) -> Any:
    return invoke(_exposed[name], args or (), None)


def to_plain(value: Any) -> Any:
    """The nearest thing that the native encoder takes."""
    numpy = sys.modules.get("numpy")
    if torch and isinstance(value, torch.Tensor) and value.layout is torch.strided:
        plain = value.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
        if _native.is_plain(plain):
            return plain
    elif numpy and isinstance(value, numpy.ndarray):
        plain = numpy.array(value, value.dtype.newbyteorder("="), order="C")
        if _native.is_plain(plain):
            return plain
    elif numpy and isinstance(value, numpy.bool_):
        return bool(value)
    elif isinstance(value, str):
        return "".join(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    for kind, convert in _CONVERSIONS:
        if isinstance(value, kind):
            return convert(value)
    raise TypeError(
        f"a call by name cannot carry this {type(value).__qualname__}: it takes None, numbers, "
        "strings, bytes, lists, tuples, dicts, dataclasses, and dense tensors and arrays"
    )


_CONVERSIONS: list[tuple[Any, Callable[[Any], Any]]] = [
    (numbers.Integral, int),
    (numbers.Real, float),
    (Mapping, dict),
    (list | tuple, list),
    (bytes | bytearray | memoryview, bytes),
]
