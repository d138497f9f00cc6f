"""Parses a module and runs MLIR's passes on it, with errors of one line."""

import re

from iree.compiler import ir, passmanager

from ckiree.errors import CompileError


def parse(source: str | bytes) -> ir.Module:
    try:
        return ir.Module.parse(source)
    except ir.MLIRError as error:
        raise invalid("the module is not valid MLIR", error) from None


def run_passes(module: ir.Module, passes: str) -> None:
    try:
        passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
    except ir.MLIRError as error:
        raise invalid("the module cannot be simplified", error) from error


def invalid(summary: str, error: ir.MLIRError) -> CompileError:
    """The first of MLIR's diagnostics, in one line."""
    if not error.error_diagnostics:
        return CompileError(summary)
    first = error.error_diagnostics[0]
    line = re.search(r":(\d+):\d+", str(first.location))
    return CompileError(f"{summary}{f' at line {line[1]}' if line else ''}: {' '.join(first.message.split())[:300]}")
