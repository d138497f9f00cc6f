"""What a command's OP or file stands for."""

import os
from pathlib import Path
from typing import Any

from ckiree import compilation
from ckiree.errors import ArgumentError
from ckiree.ops.problem import Problem
from ckiree.runtime.devices import best_target
from ckiree.runtime.kernel import Kernel, load
from ckiree.tools.cli.flag_problems import problem_of
from ckiree.tools.cli.flags import OPS, given_flags
from ckiree.tools.reading import read_text, read_tile


def source_of(what: str, flags: dict[str, Any]) -> Problem | str:
    if what in OPS:
        return problem_of(what, flags)
    if Path(what).suffix != ".mlir":
        raise ArgumentError(f"{what!r} is neither a .mlir file nor an OP: {', '.join(OPS)}")
    given_flags(flags, what)
    return read_text(what)


def kernel_of(
    what: str, tile: str | None, target: str | None, flags: dict[str, Any], *, emulate: bool = False
) -> Kernel:
    if what not in OPS and Path(what).suffix != ".mlir" and (Path(what).suffix or os.path.isfile(what)):
        given_flags(flags, what)
        if tile or target or emulate:
            raise ArgumentError(f"{what} is already compiled, so --tile, --target and --emulate do not apply")
        return load(what)
    source = source_of(what, flags)
    if emulate:
        from ckiree.tools.emulators.kernels import most_faithful

        return most_faithful(source, read_tile(tile, source), target or "sm_90a")
    return compilation.compile(source, read_tile(tile, source), target or best_target())
