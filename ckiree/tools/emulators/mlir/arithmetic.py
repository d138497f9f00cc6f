"""Rules for elementwise ops, which treat scalars and vectors alike."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from iree.compiler import ir

from ckiree.tools.emulators.mlir.lanes import Value, pack, select
from ckiree.tools.emulators.mlir.operation import Op, Rules, Type, identity

_INTEGER_TESTS = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")
_SIGNED_TESTS = range(2, 6)
_ORDERED_TESTS = ("{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}", "({0} < {1}) | ({0} > {1})")
_ORDERED = "({0} == {0}) & ({1} == {1})"
# In the order of arith.cmpf's predicates. An unordered test is the negation of the opposite ordered one.
_FLOAT_TESTS = (
    *("({0} < {1}) & ({0} > {1})", *_ORDERED_TESTS, _ORDERED),
    *(f"~({test})" for test in (*reversed(_ORDERED_TESTS), _ORDERED, "({0} < {1}) & ({0} > {1})")),
)


def _literal(attribute: ir.Attribute, type_: Type) -> Value:
    if isinstance(attribute, ir.DenseElementsAttr):
        if attribute.is_splat:
            return _literal(attribute.get_splat_value(), type_)
        return np.array([attribute[index] for index in range(type_.length)]).astype(type_.element)[:, None]
    return np.array(attribute.value).astype(type_.element)[()]


def _constant(op: Op) -> str:
    return op.source(_literal(op.ir.attributes["value"], op.result))


def _signed(op: Op, operand: int) -> str:
    type_ = op.type(operand)
    return ("-" if type_.element is np.bool_ else "") + op.call(type_.signed, op.arguments[operand])


def _infix(symbol: str, on_bits: str = "") -> Callable[[Op], str]:
    """NumPy's booleans do not wrap, so i1 may need another operator."""
    return lambda op: f" {on_bits if on_bits and op.result.element is np.bool_ else symbol} ".join(op.arguments)


def _plain(function: Callable[..., Value]) -> Callable[[Op], str]:
    return lambda op: op.call(function, *op.arguments)


def _on_signed(function: Callable[..., Value]) -> Callable[[Op], str]:
    return lambda op: op.call(op.result.element, op.call(function, *(_signed(op, i) for i in range(len(op.arguments)))))


def _rounded(function: Callable[..., Value]) -> Callable[[Op], str]:
    """Computes in a wider type, so that the result is rounded once."""

    def rule(op: Op) -> str:
        wide = np.longdouble if op.result.element is np.float64 else np.float64
        return op.call(op.result.element, op.call(function, *(op.call(wide, each) for each in op.arguments)))

    return rule


def _cast(op: Op) -> str:
    if op.result.element is np.bool_:
        return f"{op.call(np.uint8, *op.arguments)} & 1 != 0"
    return op.call(op.result.element, *op.arguments)


def _cast_signed(op: Op) -> str:
    return op.call(op.result.element, _signed(op, 0))


def _to_signed(value: Value, signed: Any) -> Value:
    """GPUs saturate, and turn NaN into zero."""
    limits, wide = np.iinfo(signed), np.nan_to_num(np.float64(value))
    return np.where(wide >= limits.max, signed(limits.max), np.maximum(wide, limits.min).astype(signed))[()]


def _compare_integers(op: Op) -> str:
    test = op.get("predicate")
    left, right = (_signed(op, 0), _signed(op, 1)) if test in _SIGNED_TESTS else op.arguments
    return f"{left} {_INTEGER_TESTS[test]} {right}"


def _extreme(function: Callable[..., Value], zeros: Callable[..., Value]) -> Callable[[Op], str]:
    """NumPy does not order the two zeros; `zeros` combines their sign bits."""

    def extreme(left: Value, right: Value) -> Value:
        bits = f"u{left.itemsize}"
        return select(left == right, zeros(left.view(bits), right.view(bits)).view(left.dtype), function(left, right))

    return _plain(extreme)


def _from_math(function: Callable[[float], float]) -> Callable[[Op], str]:
    return _rounded(lambda value: np.vectorize(function, otypes=[float])(value)[()])


def _flushed(function: Callable[[Value], Value]) -> Callable[[Value], Value]:
    def flush(value: Value) -> Value:
        return value * (abs(value) >= np.finfo(value.dtype).tiny)

    return lambda value: flush(function(flush(value)))


def _widen_e4m3(pair: Value) -> Value:
    return pack([np.uint8(pair >> shift & 0xFF).view("float8_e4m3fn").astype(np.float16) for shift in (0, 8)])


_INTRINSICS: dict[str, Callable[[Value], Value]] = {
    "llvm.nvvm.e4m3x2.to.f16x2.rn": _widen_e4m3,
    "llvm.nvvm.ex2.approx.ftz": _flushed(np.exp2),
    "llvm.nvvm.ex2.approx": np.exp2,
    "llvm.nvvm.rcp.approx.ftz": _flushed(np.reciprocal),
    "llvm.nvvm.tanh.approx": np.tanh,
    "llvm.amdgcn.rcp": _flushed(np.reciprocal),
    "llvm.amdgcn.exp2": _flushed(np.exp2),
}


def _intrinsic(op: Op) -> str:
    matches = [function for prefix, function in _INTRINSICS.items() if op.get("intrin").startswith(prefix)]
    op.require(matches, op.get("intrin"))
    return op.call(matches[0], *op.arguments)


def _permute_bytes(low: Value, high: Value, selector: Value) -> Value:
    both, result = np.uint64(high) << 32 | np.uint64(low), np.uint32(0)
    for place in range(4):
        digit = selector >> 4 * place
        byte = np.uint32(both >> 8 * (digit & 7) & 0xFF)
        result = result | select(digit & 8 != 0, (byte >> 7) * 0xFF, byte) << 8 * place
    return result


_SAME_IN_NUMPY = "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh floor ceil trunc copysign"
_INVERSES = "sin cos tan tan2 sinh cosh tanh"
_fma = _rounded(lambda left, right, total: left * right + total)

RULES: Rules = {
    "arith.constant": _constant,
    "llvm.mlir.constant": _constant,
    "arith.addi": _infix("+", "^"),
    "arith.subi": _infix("-", "^"),
    "arith.muli": _infix("*"),
    "arith.divui": _infix("//"),
    "arith.remui": _infix("%"),
    "arith.andi": _infix("&"),
    "arith.ori": _infix("|"),
    "arith.xori": _infix("^"),
    "arith.shli": _infix("<<"),
    "arith.shrui": _infix(">>"),
    "arith.minui": _plain(np.minimum),
    "arith.maxui": _plain(np.maximum),
    "arith.ceildivui": _plain(lambda left, right: left // right + (left % right != 0)),
    "arith.divsi": _on_signed(lambda left, right: (left - np.fmod(left, right)) // right),
    "arith.floordivsi": _on_signed(np.floor_divide),
    "arith.ceildivsi": _on_signed(lambda left, right: left // right + (left % right != 0)),
    "arith.remsi": _on_signed(np.fmod),
    "arith.shrsi": _on_signed(np.right_shift),
    "arith.minsi": _on_signed(np.minimum),
    "arith.maxsi": _on_signed(np.maximum),
    "arith.cmpi": _compare_integers,
    "arith.addf": _infix("+"),
    "arith.subf": _infix("-"),
    "arith.mulf": _infix("*"),
    "arith.divf": _infix("/"),
    "arith.remf": _plain(np.fmod),
    "arith.negf": _plain(np.negative),
    "llvm.intr.maximum": _extreme(np.maximum, np.bitwise_and),
    "llvm.intr.minimum": _extreme(np.minimum, np.bitwise_or),
    "arith.maxnumf": _extreme(np.fmax, np.bitwise_and),
    "arith.minnumf": _extreme(np.fmin, np.bitwise_or),
    "arith.cmpf": lambda op: _FLOAT_TESTS[op.get("predicate")].format(*op.arguments),
    "arith.select": _plain(select),
    "arith.bitcast": lambda op: f"{op.arguments[0]}.view({op.source(op.result.element)})",
    "arith.fptosi": lambda op: op.call(op.result.element, op.call(_to_signed, *op.arguments, op.result.signed)),
    **{f"arith.{name}": _cast for name in ("extui", "trunci", "index_castui", "extf", "truncf", "uitofp", "fptoui")},
    **{f"arith.{name}": _cast_signed for name in ("extsi", "index_cast", "sitofp")},
    **{f"llvm.{name}": _cast for name in ("fptrunc", "fpext", "inttoptr", "ptrtoint")},
    "llvm.addrspacecast": identity,
    "llvm.call_intrinsic": _intrinsic,
    "llvm.intr.fma": _fma,
    "nvvm.prmt": _plain(_permute_bytes),
    "nvvm.rcp.approx.ftz.f": _plain(_flushed(np.reciprocal)),
    **{f"math.{name}": _plain(getattr(np, name)) for name in _SAME_IN_NUMPY.split()},
    **{f"math.{name}": _plain(getattr(np, name)) for name in ("isnan", "isinf", "isfinite")},
    **{f"math.a{name}": _plain(getattr(np, f"arc{name}")) for name in _INVERSES.split()},
    "math.fma": _fma,
    "math.absf": _plain(np.abs),
    "math.absi": _on_signed(np.abs),
    "math.ctpop": lambda op: op.call(op.result.element, op.call(np.bitwise_count, *op.arguments)),
    "math.powf": _plain(np.power),
    "math.fpowi": lambda op: op.call(op.result.element, op.call(np.float_power, op.arguments[0], _signed(op, 1))),
    "math.rsqrt": _rounded(lambda value: 1 / np.sqrt(value)),
    "math.round": _rounded(lambda value: np.trunc(value + np.copysign(0.5, value))),
    "math.roundeven": _plain(np.rint),
    "math.clampf": _plain(np.clip),
    "math.erf": _from_math(math.erf),
    "math.erfc": _from_math(math.erfc),
}
