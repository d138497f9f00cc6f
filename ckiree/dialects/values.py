"""SSA values with Python's operators.

Python numbers and the host's sizes mix freely with values, so one formula serves static and run-time sizes.
`//`, `%` and `>>` are unsigned, and comparisons are signed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes  # noqa: F401  (registers bfloat16 and fp8 with NumPy)
import numpy as np
from iree.compiler import ir
from iree.compiler.dialects import arith, vector

from ckiree.dialects.dtypes import BOOL, I32, I64, INTEGERS, DType

# A value, or a Python number that stands for a constant.
Int: TypeAlias = Any
Bool: TypeAlias = Any


class HostSize:
    """An integer that the host computes for each call. Arithmetic among these and numbers stays on the host.

    One that meets a value, or is compared, becomes an argument of the kernel that is being built.
    """

    def applied(self, function: str, *others: Any) -> HostSize:
        """One of `runtime.formulas.FUNCTIONS`."""
        raise NotImplementedError

    def __lt__(self, other: Any) -> Bool:
        return on_device(self) < on_device(other)

    def __le__(self, other: Any) -> Bool:
        return on_device(self) <= on_device(other)

    def __gt__(self, other: Any) -> Bool:
        return on_device(self) > on_device(other)

    def __ge__(self, other: Any) -> Bool:
        return on_device(self) >= on_device(other)


ARGUMENT: ContextVar[Callable[[Any, DType], Int]] = ContextVar("argument")  # Gives a host's size as I32 or I64.


def on_device(number: Any, dtype: DType | None = None) -> Any:
    """A host's size as a number or a value. All else stays as it is."""
    return ARGUMENT.get()(number, I64 if dtype == I64 else I32) if isinstance(number, HostSize) else number


def ir_type(dtype: DType, lanes: int = 1) -> ir.Type:
    return ir.Type.parse(dtype.storage if lanes == 1 else f"vector<{lanes}x{dtype.storage}>")


def _operator(integer: str, floating: str = "", *, flip: bool = False) -> Callable[[Value, Any], Any]:
    def apply(self: Value, other: Any) -> Any:
        if not isinstance(other, Value | int | float | HostSize):
            return NotImplemented
        size, other = other, on_device(other, self.dtype)
        if integer in ("divui", "remui") and isinstance(size, HostSize) and isinstance(other, Value) and not flip:
            quotient = _quotient(self, size)
            return quotient if integer == "divui" else self - quotient * other
        return _binary(integer, floating, *((other, self) if flip else (self, other)))

    return apply


def _quotient(dividend: Value, divisor: HostSize) -> Value:
    """No GPU has an instruction that divides. As for a constant, a product and a shift do, up to 2^31."""
    if dividend.dtype != I32:
        return dividend // on_device(divisor.applied("max", 1), I64)
    reciprocal, shift = (value_of(divisor.applied(each)).resize(I64, signed=False) for each in ("reciprocal", "shift"))
    return (dividend.resize(I64, signed=False) * reciprocal >> shift).resize(I32)


def _comparison(integer: str, floating: str = "") -> Callable[[Value, Any], Value]:
    def apply(self: Value, other: Any) -> Value:
        left, right = unify(self, other)
        if left.dtype.is_float:
            result = arith.cmpf(arith.CmpFPredicate[floating], left.ir, right.ir)
        else:
            result = arith.cmpi(arith.CmpIPredicate[integer], left.ir, right.ir)
        return Value(result, BOOL, left.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A scalar, or a vector of several `lanes`."""

    ir: ir.Value
    dtype: DType
    lanes: int = 1

    __add__, __radd__ = _operator("addi", "addf"), _operator("addi", "addf", flip=True)
    __sub__, __rsub__ = _operator("subi", "subf"), _operator("subi", "subf", flip=True)
    __mul__, __rmul__ = _operator("muli", "mulf"), _operator("muli", "mulf", flip=True)
    __truediv__, __rtruediv__ = _operator("", "divf"), _operator("", "divf", flip=True)
    __floordiv__, __rfloordiv__ = _operator("divui"), _operator("divui", flip=True)
    __mod__, __rmod__ = _operator("remui"), _operator("remui", flip=True)
    __and__, __rand__ = _operator("andi"), _operator("andi", flip=True)
    __or__, __ror__ = _operator("ori"), _operator("ori", flip=True)
    __xor__, __rxor__ = _operator("xori"), _operator("xori", flip=True)
    __lshift__, __rlshift__ = _operator("shli"), _operator("shli", flip=True)
    __rshift__ = _operator("shrui")
    __lt__, __le__ = _comparison("slt", "OLT"), _comparison("sle", "OLE")
    __gt__, __ge__ = _comparison("sgt", "OGT"), _comparison("sge", "OGE")
    eq, ne, below = _comparison("eq", "OEQ"), _comparison("ne", "UNE"), _comparison("ult")

    def __invert__(self) -> Value:
        return self ^ constant(-1, self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth while a kernel is built; use `when` or `select`")

    def __getitem__(self, index: int | slice) -> Value:
        if isinstance(index, slice):
            return pack(self.elements()[index])
        return self if self.lanes == 1 else Value(vector.extract(self.ir, [], [index]), self.dtype)

    def elements(self) -> list[Value]:
        if self.lanes == 1:
            return [self]
        return [Value(element, self.dtype) for element in vector.ToElementsOp(self.ir).results]

    def broadcast(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        return Value(vector.broadcast(ir_type(self.dtype, lanes), self.ir), self.dtype, lanes)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as elements of `dtype`, of which there may be more or fewer."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        if dtype.storage == self.dtype.storage:
            return Value(self.ir, dtype, lanes)
        if lanes == self.lanes:
            return Value(arith.bitcast(ir_type(dtype, lanes), self.ir), dtype, lanes)
        source = self.ir if self.lanes > 1 else vector.broadcast(ir.VectorType.get([1], self.ir.type), self.ir)
        result = vector.bitcast(ir.VectorType.get([lanes], ir_type(dtype)), source)
        return Value(result if lanes > 1 else vector.extract(result, [], [0]), dtype, lanes)

    def resize(self, dtype: DType, *, signed: bool = True) -> Value:
        """An integer at another width."""
        if dtype.bits == self.dtype.bits:
            return self
        extend = arith.extsi if signed and self.dtype != BOOL else arith.extui
        change = extend if dtype.bits > self.dtype.bits else arith.trunci
        return Value(change(ir_type(dtype, self.lanes), self.ir), dtype, self.lanes)


def constant(number: float, dtype: DType, lanes: int = 1) -> Value:
    element = ir_type(dtype)
    if dtype.storage != dtype.mlir:
        number = int(np.array(number, dtype.name).view(INTEGERS[dtype.bits].name))
    if dtype.storage.startswith("f"):
        attribute = ir.FloatAttr.get(element, float(number))
    else:
        half = 1 << dtype.bits - 1
        attribute = ir.IntegerAttr.get(element, (int(number) + half) % (2 * half) - half)
    return Value(arith.ConstantOp(element, attribute).result, dtype).broadcast(lanes)


def value_of(number: Any, dtype: DType | None = None) -> Value:
    """A value for a number or a value. Integers are resized to `dtype`."""
    number = on_device(number, dtype)
    if isinstance(number, Value):
        return number.resize(dtype) if dtype and not dtype.is_float else number
    if dtype is None:
        dtype = BOOL if isinstance(number, bool) else I32 if -(2**31) <= number < 2**31 else I64
    return constant(number, dtype)


def unify(left: Any, right: Any) -> tuple[Value, Value]:
    """Two values of one type: numbers take the other's, integers widen and scalars broadcast."""
    typed = [each for each in (left, right) if isinstance(each, Value)] or [value_of(left)]
    dtype = max((each.dtype for each in typed), key=lambda each: each.bits)
    if dtype == I32 and any(isinstance(each, int) and not -(2**31) <= each < 2**31 for each in (left, right)):
        dtype = I64
    lanes = max(each.lanes for each in typed)
    return value_of(left, dtype).broadcast(lanes), value_of(right, dtype).broadcast(lanes)


def _binary(integer: str, floating: str, left: Any, right: Any) -> Any:
    commutes = integer in ("addi", "muli", "andi", "ori", "xori")
    if commutes and not isinstance(left, Value):
        left, right = right, left
    if isinstance(right, int) and not left.dtype.is_float:
        if integer == "andi" and isinstance(right, bool):
            return left if right else False
        if right == (1 if integer in ("muli", "divui") else 0) and integer not in ("andi", "remui"):
            return left
        if (integer, right) in (("muli", 0), ("remui", 1)):
            return 0
    left, right = unify(left, right)
    assert not left.dtype.is_float or left.dtype.storage == left.dtype.mlir, f"widen {left.dtype} first"
    return Value(
        getattr(arith, floating if left.dtype.is_float else integer)(left.ir, right.ir), left.dtype, left.lanes
    )


def pack(parts: Sequence[Value]) -> Value:
    """The lanes of all `parts`, in order, as one value."""
    if len(parts) == 1:
        return parts[0]
    elements = [element.ir for part in parts for element in part.elements()]
    dtype = parts[0].dtype
    return Value(vector.from_elements(ir_type(dtype, len(elements)), elements), dtype, len(elements))


def select(condition: Bool, chosen: Any, otherwise: Any) -> Any:
    if not isinstance(condition, Value):
        return chosen if condition else otherwise
    chosen, otherwise = unify(chosen, otherwise)
    lanes = max(condition.lanes, chosen.lanes)
    result = arith.select(condition.ir, chosen.broadcast(lanes).ir, otherwise.broadcast(lanes).ir)
    return Value(result, chosen.dtype, lanes)


def pick(index: Int, values: Sequence[Any]) -> Any:
    """`values[index]`. Registers have no addresses, so it takes a choice for each."""
    chosen = values[0]
    for number, value in enumerate(values[1:], 1):
        chosen = select(within(index - number, 1), value, chosen)
    return chosen


def look_up(index: Int, table: Sequence[int]) -> Int:
    """`table[index]`, by arithmetic where the numbers are evenly spaced runs."""
    if len(table) == 1:
        return table[0]
    step = table[1] - table[0]
    run = next((length for length, number in enumerate(table) if number != table[0] + length * step), len(table))
    if list(table) != [first + place * step for first in table[::run] for place in range(run)]:
        return pick(index, table)
    return look_up(index // run, table[::run]) + (index % run if run < len(table) else index) * step


def minimum(left: Int, right: Int) -> Int:
    return _on_host("min", left, right) or select(left < right, left, right)


def maximum(left: Int, right: Int) -> Int:
    return _on_host("max", left, right) or select(left > right, left, right)


def _on_host(function: str, left: Int, right: Int) -> HostSize | None:
    size, other = (left, right) if isinstance(left, HostSize) else (right, left)
    return size.applied(function, other) if isinstance(size, HostSize) and not isinstance(other, Value) else None


def within(index: Int, size: Int) -> Bool:
    """Whether 0 <= index < size."""
    if isinstance(index, Value | HostSize) or isinstance(size, Value | HostSize):
        return value_of(index).below(size)
    return 0 <= index < size


def fma(left: Value, right: Value, total: Value) -> Value:
    """left * right + total, rounded once."""
    left, right = left.broadcast(total.lanes), right.broadcast(total.lanes)
    if not total.dtype.is_float:
        return left * right + total
    fused = ir.Operation.create("llvm.intr.fma", [total.ir.type], [left.ir, right.ir, total.ir])
    return Value(fused.result, total.dtype, total.lanes)


def ceil_div(size: Int, step: Int) -> Int:
    return (size + (step - 1)) // step


def round_up(size: Int, step: Int) -> Int:
    return ceil_div(size, step) * step


def unravel(index: Int, sizes: Sequence[Int]) -> list[Int]:
    """The row-major coordinates of `index`. The first is not wrapped, so it shows an index past the end."""
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(index % size)
        index = index // size
    return [index, *reversed(coordinates)] if sizes else []
