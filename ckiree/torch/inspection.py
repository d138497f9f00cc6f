"""Finds the modules whose own code may call a convolution function.

Redirecting those calls adds microseconds to every other operation in the module, so the rest are spared it.
"""

import functools
import inspect
import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from ckiree.torch.converted import FUNCTIONS

_NAMES = frozenset(each.__name__.partition(".")[0] for each in FUNCTIONS)
_NAME_START = re.compile(r"conv(_transpose)?(\{\w*\}d|%[sd]d)?")  # As in getattr(functional, f"conv{rank}d").
_SKIPPED_PACKAGES = frozenset({"torch", "ckiree", "numpy", *sys.stdlib_module_names})
_ENTRIES = ("forward", "_conv_forward")


def calls_convolution(module: nn.Module) -> bool:
    """Follows the names in `forward` through methods, globals, closures and attributes. It runs none of the code."""
    waiting, seen = [(each, module) for each in _attributes(module, _ENTRIES)], {}
    while waiting:
        value, owner = waiting.pop()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if any(value is each for each in FUNCTIONS):
            return True
        if type(value) is not FunctionType:
            waiting += _parts(value, owner)
        elif _is_foreign(value.__globals__.get("__name__")):
            names = _names(value.__code__)
            # A name that cannot be traced to something else, as a layer called `conv1d` can, may be the function.
            if any(not _attributes(owner, [name]) for name in names & _NAMES):
                return True
            waiting += _reached(value, owner, names)
        elif hasattr(value, "__wrapped__"):
            waiting.append((value.__wrapped__, owner))
    return False


def _is_foreign(python_module: Any) -> bool:
    return str(python_module).partition(".")[0] not in _SKIPPED_PACKAGES


@functools.lru_cache(maxsize=4096)
def _names(code: CodeType) -> frozenset[str]:
    """The globals and attributes that a function names, with its inner functions'."""
    names = set(code.co_names)
    for each in code.co_consts:
        if isinstance(each, CodeType):
            names |= _names(each)
        elif isinstance(each, str) and "getattr" in names and (each in _NAMES or _NAME_START.fullmatch(each)):
            names |= _NAMES
    return frozenset(names)


def _reached(function: FunctionType, owner: Any, names: frozenset[str]) -> Iterator[tuple[Any, Any]]:
    """What a function may call, each with the object that would be its `self`."""
    known = [function.__globals__[name] for name in names if name in function.__globals__]
    known += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    known += [each for cell in function.__closure__ or () for each in _contents(cell)]
    yield from ((each, owner) for each in known)
    holders, seen = [owner, *known], set()
    while holders:
        if id(holder := holders.pop()) not in seen and _may_hold_code(holder):
            seen.add(id(holder))
            holders += (found := _attributes(holder, names))
            yield from ((each, holder) for each in found)


def _contents(cell: Any) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:  # The variable was deleted, or is not yet set.
        return []


def _may_hold_code(value: Any) -> bool:
    return issubclass(type(value), ModuleType) or any(_is_foreign(each.__module__) for each in _classes(value))


def _classes(value: Any) -> tuple[type, ...]:
    return (value if issubclass(type(value), type) else type(value)).__mro__


def _attributes(holder: Any, names: Any) -> list[Any]:
    """In every base class too, for `super()`."""
    spaces: list[Any] = [vars(each) for each in _classes(holder)]
    if inspect.getattr_static(holder, "__dict__", None) is not None:
        spaces.append(vars(holder))
    if issubclass(type(holder), nn.Module):
        spaces.append(dict(holder.named_children()))
    return [space[name] for space in spaces for name in names if name in space]


def _parts(value: Any, owner: Any) -> list[tuple[Any, Any]]:
    """The functions behind a wrapper, a table or a callable object. A module that is called is judged by itself."""
    kind = type(value)
    if kind in (list, tuple, dict):
        return [(each, owner) for each in (value.values() if kind is dict else value) if callable(each)]
    if kind in (staticmethod, classmethod) or inspect.ismethod(value):
        return [(value.__func__, getattr(value, "__self__", owner))]
    if kind is functools.partial:
        return [(value.func, owner)]
    if kind is property:
        return [(value.fget, owner)]
    if issubclass(kind, nn.Module) or not _may_hold_code(value):
        return []
    return [(each, value) for each in _attributes(value, ["__call__"])]
