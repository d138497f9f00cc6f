"""An MLIR op as a rule sees it. A rule turns one op into a Python expression."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from iree.compiler import ir

from ckiree.dialects.dtypes import BY_MLIR
from ckiree.tools.emulators.errors import EmulationError


@dataclass(frozen=True)
class Type:
    """Integers are held unsigned, and pointers as int64."""

    element: Any  # A NumPy scalar type.
    length: int = 0  # Of a vector; zero for a scalar.
    fields: tuple[Type, ...] = ()

    @property
    def element_bytes(self) -> int:
        return np.dtype(self.element).itemsize

    @property
    def bytes(self) -> int:
        return self.element_bytes * (self.length or 1)

    @property
    def signed(self) -> Any:
        return np.dtype(f"i{self.element_bytes}").type


@cache
def parse_type(text: str) -> Type:
    if text.startswith(("!llvm.ptr", "memref")):
        return Type(np.int64)
    if struct := re.fullmatch(r"!llvm.struct<\((.*)\)>", text):
        return Type(None, fields=tuple(map(parse_type, struct[1].split(", "))))
    if vector := re.fullmatch(r"vector<(\d+)x(\w+)>", text):
        return Type(parse_type(vector[2]).element, int(vector[1]))
    if text not in BY_MLIR:
        raise EmulationError(f"the type {text} is not modelled")
    return Type(np.dtype(re.sub("^int", "uint", BY_MLIR[text].name)).type)


class Symbols:
    """The global names of generated code."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {}

    def bind(self, thing: Any) -> str:
        name = f"g{id(thing):x}"
        self.objects[name] = thing
        return name


class Op:
    def __init__(self, operation: ir.Operation, arguments: list[str], symbols: Symbols, mask: str) -> None:
        self.ir, self.arguments, self.symbols, self.mask = operation, arguments, symbols, mask
        self.is_pure = True

    @property
    def result(self) -> Type:
        return parse_type(str(self.ir.results[0].type))

    def type(self, operand: int) -> Type:
        return parse_type(str(self.ir.operands[operand].type))

    def has(self, name: str) -> bool:
        return name in self.ir.attributes

    def get(self, name: str, default: Any = None) -> Any:
        """A number, flag or string."""
        return self.ir.attributes[name].value if self.has(name) else default

    def keyword(self, name: str, default: str = "") -> str:
        """The case of an enumeration: "row" for `#nvvm.mma_layout<row>`."""
        return re.findall(r"[\w.]+", str(self.ir.attributes[name]))[-1] if self.has(name) else default

    def numbers(self, name: str) -> list[int]:
        """The numbers of an array or a shape."""
        return [int(number) for number in re.findall(r"(?<!\w)-?\d+", str(self.ir.attributes[name]))]

    def segments(self) -> list[list[str]]:
        """The arguments by group, for an op with several optional or variadic operands."""
        remaining = iter(self.arguments)
        return [[next(remaining) for _ in range(size)] for size in self.numbers("operandSegmentSizes")]

    def require(self, condition: Any, feature: str) -> None:
        if not condition:
            raise EmulationError(f"{feature} is not modelled")

    def source(self, argument: Any) -> str:
        """Strings are source already, lists become tuples, and other objects are passed by name."""
        if isinstance(argument, list):
            return f"({''.join(f'{self.source(item)}, ' for item in argument)})"
        return argument if isinstance(argument, str) else self.symbols.bind(argument)

    def call(self, function: Callable[..., Any], *arguments: Any) -> str:
        """A call whose result depends on its arguments alone."""
        return self.source(function) + self.source(list(arguments))

    def act(self, function: Callable[..., Any], *arguments: Any) -> str:
        """A call of `function(strand, mask, *arguments)`. A generator may block."""
        self.is_pure = False
        call = self.call(function, "strand", self.mask, *arguments)
        return f"yield from {call}" if inspect.isgeneratorfunction(function) else call


Rules = dict[str, Callable[[Op], str]]


def acting(function: Callable[..., Any], *attributes: str) -> Callable[[Op], str]:
    """The rule that passes an op's operands, then some of its attributes, to `function`."""
    return lambda op: op.act(function, *op.arguments, *map(op.get, attributes))


def ignored(op: Op) -> str:
    return ""


def identity(op: Op) -> str:
    return op.arguments[0]
