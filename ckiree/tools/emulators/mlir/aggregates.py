"""Rules that build vectors and structs, and take them apart."""

from collections.abc import Sequence

import numpy as np

from ckiree.dialects.nvvm import MASKED_XOR
from ckiree.tools.emulators.mlir.lanes import Value, by_thread, elements, pack
from ckiree.tools.emulators.mlir.operation import Op, Rules, Type, identity, ignored


def _filled(type_: Type, byte: int) -> Value:
    if type_.fields:
        return tuple(_filled(field, byte) for field in type_.fields)
    return np.full(type_.element_bytes, byte, np.uint8).view(type_.element)[0]


def _replaced(parts: Sequence[Value], index: int, part: Value) -> tuple[Value, ...]:
    return tuple(part if each == index else parts[each] for each in range(len(parts)))


def _reinterpret(value: Value, source: Type, result: Type) -> Value:
    vector = by_thread(value, source.length).view(result.element).T
    return vector if result.length else elements(vector, 1)[0]


def _bitcast(op: Op) -> str:
    return op.call(_reinterpret, *op.arguments, op.type(0), op.result)


def _elements(op: Op, operand: int = 0) -> str:
    return op.call(elements, op.arguments[operand], op.type(operand).length)


def _position(op: Op, name: str) -> int:
    position = op.numbers(name)
    op.require(len(position) == 1 and position[0] >= 0, "a nested or run-time position")
    return position[0]


def _to_elements(op: Op) -> str:
    return _elements(op) + ("[0]" if op.type(0).length == 1 else "")


def _insert(op: Op) -> str:
    return op.call(pack, op.call(_replaced, _elements(op, 1), _position(op, "static_position"), op.arguments[0]))


def _shuffle(op: Op) -> str:
    return op.call(pack, f"[(*{_elements(op)}, *{_elements(op, 1)})[i] for i in {op.numbers('mask')}]")


def _masked_xor(word: Value, mask: Value, flipped: Value) -> Value:
    return word & mask ^ flipped


def _inline_asm(op: Op) -> str:
    if op.get("asm_string") == MASKED_XOR:
        return op.call(_masked_xor, *op.arguments)
    op.require(not op.get("asm_string"), f"the assembly {op.get('asm_string')!r}")
    if not op.ir.results:
        return ignored(op)
    return op.source(op.arguments) if op.result.fields else identity(op)


RULES: Rules = {
    "vector.broadcast": lambda op: f"{_elements(op)}[0]" if op.type(0).length == 1 else identity(op),
    "vector.bitcast": _bitcast,
    "vector.extract": lambda op: f"{_elements(op)}[{_position(op, 'static_position')}]",
    "vector.insert": _insert,
    "vector.shuffle": _shuffle,
    "vector.from_elements": lambda op: op.call(pack, op.arguments),
    "vector.to_elements": _to_elements,
    "llvm.bitcast": _bitcast,
    "llvm.extractvalue": lambda op: f"{op.arguments[0]}[{_position(op, 'position')}]",
    "llvm.insertvalue": lambda op: op.call(_replaced, op.arguments[0], _position(op, "position"), op.arguments[1]),
    "llvm.inline_asm": _inline_asm,
    "llvm.mlir.zero": lambda op: op.source(_filled(op.result, 0)),
    **dict.fromkeys(("llvm.mlir.undef", "llvm.mlir.poison"), lambda op: op.source(_filled(op.result, 0xFF))),
}
