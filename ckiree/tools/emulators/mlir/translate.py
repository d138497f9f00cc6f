"""Turns a kernel's function into Python source."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from iree.compiler import ir

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir import accesses, aggregates, arithmetic, barriers, matrices, tma, warps, wgmma
from ckiree.tools.emulators.mlir.lanes import narrow, select, settle, trips
from ckiree.tools.emulators.mlir.operation import Op, Symbols
from ckiree.tools.emulators.mlir.threads import Strand, Wait

FILENAME = "<kernel>"
_MODULES = (accesses, aggregates, arithmetic, barriers, matrices, tma, warps, wgmma)
_RULES = {name: rule for module in _MODULES for name, rule in module.RULES.items()}

Body = Callable[[Strand], Iterator[Wait]]


def _describe(operation: ir.Operation) -> str:
    line = re.search(r":(\d+):\d+", str(operation.location))
    return f"{operation.name} on line {line[1]}" if line else operation.name


class Translation:
    """A generator function for the kernel, after a prologue that computes what is the same in every block."""

    def __init__(self, function: ir.Operation) -> None:
        self._symbols = Symbols()
        self._names: dict[ir.Value, str] = {}
        self._invariant: set[str] = set()
        self._prologue: list[tuple[str, Any]] = []
        self._body: list[tuple[str, Any]] = [("def body(strand):", None), (" yield from ()", None)]
        self._body.append((" mask1 = strand.present", None))
        self._region(function.regions[0], 1, "mask1")
        lines, self._origins = zip(*self._prologue, *self._body)
        self._code = compile("\n".join(lines), FILENAME, "exec")

    def instantiate(self, **launch: Any) -> Body:
        """The function for given values of `thread`, `rank`, `shared` and `constants`."""
        namespace = self._symbols.objects | launch
        exec(self._code, namespace)
        return namespace["body"]

    def origin(self, line: int) -> str:
        """The op behind a line of the source."""
        return _describe(self._origins[line - 1])

    def _define(self, values: Sequence[ir.Value]) -> list[str]:
        for value in values:
            self._names[value] = f"v{len(self._names)}"
        return [self._names[value] for value in values]

    def _emit(self, op: Op, depth: int, *lines: str) -> None:
        self._body += [(" " * depth + line, op.ir) for line in lines]

    def _region(self, region: ir.Region, depth: int, mask: str) -> list[str]:
        """Emits the ops, and returns the names that the terminator yields."""
        *ops, terminator = (view.operation for view in region.blocks[0].operations)
        for operation in ops:
            op = Op(operation, [self._names[value] for value in operation.operands], self._symbols, mask)
            control = {"scf.if": self._branch, "scf.for": self._loop, "scf.while": self._repeat}
            control.get(operation.name, self._statement)(op, depth)
        return [self._names[value] for value in terminator.operands]

    def _statement(self, op: Op, depth: int) -> None:
        try:
            op.require(op.ir.name in _RULES, "this op")
            source = _RULES[op.ir.name](op)
        except EmulationError as error:
            raise EmulationError(f"{_describe(op.ir)}: {error}") from None
        values = list(op.ir.results)
        is_invariant = op.is_pure and self._invariant.issuperset(op.arguments)
        if len(values) == 1 and source.isidentifier():
            self._names[values[0]] = source
            if is_invariant:
                self._invariant.add(source)
        elif values and is_invariant:
            results = self._define(values)
            self._invariant.update(results)
            self._prologue.append(
                (f"{', '.join(results)} = {op.call(settle, source) if len(values) == 1 else source}", op.ir)
            )
        elif source:
            self._emit(op, depth, f"{', '.join(self._define(values))} = {source}" if values else source)

    def _branch(self, op: Op, depth: int) -> None:
        (condition,), results = op.arguments, op.source(self._define(list(op.ir.results)))
        then, otherwise = op.ir.regions
        taken, other = f"mask{depth + 1}", f"other{depth + 1}"
        self._emit(op, depth, f"if ({taken} := {op.call(narrow, op.mask, condition)}) is not False:")
        self._emit(op, depth + 1, f"{results} = {op.source(self._region(then, depth + 1, taken))}")
        if len(otherwise.blocks):
            self._emit(op, depth, f"if ({other} := {op.call(narrow, op.mask, f'~{condition}')}) is not False:")
            yielded = op.source(self._region(otherwise, depth + 1, other))
            merged = op.call(select, condition, results, yielded)
            self._emit(op, depth + 1, f"{results} = {yielded} if {taken} is False else {merged}")

    def _repeat(self, op: Op, depth: int) -> None:
        test, step = op.ir.regions
        carried, running = self._define(list(test.blocks[0].arguments)), f"mask{depth + 1}"
        self._names.update([*zip(op.ir.results, carried), *zip(step.blocks[0].arguments, carried)])
        state = op.source(carried)
        self._emit(op, depth, f"{state} = {op.source(op.arguments)}", f"{running} = {op.mask}", "while True:")
        condition, *passed = self._region(test, depth + 1, running)
        op.require(passed == carried, "a condition that changes the state")
        self._emit(op, depth + 1, f"if ({running} := {op.call(narrow, running, condition)}) is False: break")
        yielded = op.source(self._region(step, depth + 1, running))
        self._emit(
            op,
            depth + 1,
            f"{state} = {yielded} if {running} is {op.mask} else {op.call(select, running, yielded, state)}",
        )

    def _loop(self, op: Op, depth: int) -> None:
        op.require(not op.has("unsignedCmp"), "an unsigned loop")
        index, *carried = self._define(list(op.ir.regions[0].blocks[0].arguments))
        self._names.update(zip(op.ir.results, carried))
        state, running = op.source(carried), f"mask{depth + 1}"
        self._emit(op, depth, f"{state} = {op.source(op.arguments[3:])}")
        self._emit(
            op, depth, f"for {index}, {running} in {op.call(trips, op.mask, op.type(0).signed, *op.arguments[:3])}:"
        )
        yielded = op.source(self._region(op.ir.regions[0], depth + 1, running))
        self._emit(
            op,
            depth + 1,
            f"{state} = {yielded} if {running} is {op.mask} else {op.call(select, running, yielded, state)}",
        )
