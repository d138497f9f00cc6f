"""Keeps IREE's backends from changing special values: NaN in a GPU's extremes, and a CPU's subnormal numbers."""

import io
from collections.abc import Iterator

from iree.compiler import ir, passmanager
from iree.compiler.dialects import arith, llvm

from ckiree.dialects import attributes
from ckiree.lowering.reading.operations import walk
from ckiree.lowering.targets import Target

_DROPPING_NAN = {"arith.maximumf": arith.maxnumf, "arith.minimumf": arith.minnumf}
# For each processor: code that stops flushing and gives the old mode, code that restores it, and what both change.
# On x86 they step over the 128 bytes below the stack pointer, which a function may be using.
_X86 = (
    "sub $$136, %rsp; stmxcsr (%rsp); mov (%rsp), $0; andl $$0xffff7fbf, (%rsp); ldmxcsr (%rsp); add $$136, %rsp",
    "sub $$136, %rsp; mov $0, (%rsp); ldmxcsr (%rsp); add $$136, %rsp",
    "~{memory},~{flags}",
)
_ARM = ("mrs $0, fpcr\nbic x9, $0, #0x1000000\nmsr fpcr, x9", "msr fpcr, $0", "~{memory},~{x9}")


def keep_nan(module: ir.Module) -> None:
    """For a GPU, IREE turns these two into instructions that drop NaN, so each gets a test of its own."""
    if not _extremes(module):
        return
    # A named op's body cannot be changed.
    passmanager.PassManager.parse("builtin.module(func.func(linalg-generalize-named-ops))").run(module.operation)
    for op in _extremes(module):
        with ir.InsertionPoint(op):
            either_is_nan, nan = arith.cmpf(arith.CmpFPredicate.UNO, *op.operands), arith.addf(*op.operands)
            op.result.replace_all_uses_with(arith.select(either_is_nan, nan, _DROPPING_NAN[op.name](*op.operands)))
        op.erase()


def _extremes(module: ir.Module) -> list[ir.Operation]:
    functions = (each for each in module.body if each.operation.name == "func.func")
    return [op for each in functions for op in walk(each) if op.name in _DROPPING_NAN]


def keeping_subnormals(compiled: bytes, target: Target) -> bytes:
    """IREE's threads flush them to zero. This has each entry point of a half-compiled module turn that off."""
    enter, leave, changes = _ARM if target.machine == "aarch64" else _X86
    with attributes.new_context(), ir.Location.unknown():
        module, text = ir.Module.parse(compiled), io.BytesIO()
        for executable in (each for each in module.body if each.operation.name == "hal.executable"):
            ops = list(_outline(executable.operation))
            exported = {op.attributes["sym_name"].value for op in ops if op.name == "hal.executable.export"}
            for function in (
                op for op in ops if op.name == "llvm.func" and op.attributes["sym_name"].value in exported
            ):
                blocks = list(function.regions[0])
                with ir.InsertionPoint.at_block_begin(blocks[0]):
                    mode = llvm.inline_asm(
                        ir.IntegerType.get_signless(64), [], enter, f"=&r,{changes}", has_side_effects=True
                    )
                for end in (block.operations[len(block.operations) - 1] for block in blocks):
                    if end.operation.name == "llvm.return":
                        with ir.InsertionPoint(end):
                            llvm.inline_asm(None, [mode], leave, f"r,{changes}", has_side_effects=True)
        module.operation.write_bytecode(text)
        return text.getvalue()


def _outline(op: ir.Operation) -> Iterator[ir.Operation]:
    """The ops within, but for those of function bodies."""
    for inner in (each.operation for region in op.regions for block in region for each in block):
        yield inner
        if inner.name != "llvm.func":
            yield from _outline(inner)
