"""Functions and classes by name, as "module:qualified.name"."""

import functools
import importlib
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any


@functools.lru_cache(maxsize=4096)
def _split(name: str) -> tuple[str, tuple[str, ...]]:
    module, _, path = name.partition(":")
    return module, tuple(path.split("."))


def resolve(name: str) -> Any:
    """What the name stands for now. Like pickle, it imports the module if need be."""
    module, path = _split(name)
    found = sys.modules.get(module)
    if found is None or not hasattr(found, path[0]):
        # This also waits for another thread that is importing it.
        found = importlib.import_module(module)
    for attribute in path:
        found = getattr(found, attribute)
    return found


def name_or_self(func: Any) -> Any:
    """The name of a function or a class that has one. Anything else must be pickled."""
    kind = type(func)
    if kind is FunctionType or isinstance(func, type):
        name = f"{func.__module__}:{func.__qualname__}"
    elif kind is BuiltinFunctionType and func.__module__:
        name = f"{func.__module__}:{func.__name__}"
    else:
        return func
    try:
        return name if resolve(name) is func else func
    except (AttributeError, ImportError):
        return func


def label(callee: Any) -> str:
    """For people: what is called, given as a name or as anything that can be called."""
    name = callee if isinstance(callee, str) else getattr(callee, "__name__", None)
    return name if isinstance(name, str) and name else type(callee).__qualname__


def describe(callee: Any) -> str:
    """For errors: a call to a function, to a name, or with `None` for a reference's value."""
    if callee is None:
        return "RRef.to_here()"
    return f"the call to {label(callee).rpartition(':')[2]}"
