"""What a command's OP or file stands for."""

import os
from pathlib import Path
from typing import Any

from ckiree import compilation
from ckiree.errors import ArgumentError
from ckiree.importing import SUFFIXES, model_of
from ckiree.lowering.model import Model
from ckiree.ops.problem import Problem
from ckiree.runtime.devices import best_target
from ckiree.runtime.kernel import Kernel, load
from ckiree.tools.cli.flag_problems import problem_of
from ckiree.tools.cli.flags import OPS, given_flags
from ckiree.tools.cli.model_options import ModelOptions
from ckiree.tools.reading import read_tile


def source_of(what: str, flags: dict[str, Any], options: ModelOptions) -> Problem | Model:
    if what in OPS:
        if options.weights or options.sizes:
            raise ArgumentError(f"--weights and --size are for a model's file, not for {what}")
        return problem_of(what, flags)
    if not _is_model(what):
        raise ArgumentError(f"{what!r} is neither a .mlir file nor an OP: {', '.join(OPS)}; nor .onnx or .pt2")
    given_flags(flags, what)
    return model_of(Path(what), options.weights or None, options.sizes)


def kernel_of(
    what: str,
    tile: str | None,
    target: str | None,
    flags: dict[str, Any],
    options: ModelOptions,
    *,
    emulate: bool = False,
) -> Kernel:
    functions = _artifact_of(what, tile, target, flags, options, emulate).functions
    if (name := options.function or next(iter(functions))) not in functions:
        raise ArgumentError(f"--function is {name!r}; {what} has {', '.join(functions)}{' under --emulate' * emulate}")
    return functions[name]


def _artifact_of(
    what: str, tile: str | None, target: str | None, flags: dict[str, Any], options: ModelOptions, emulate: bool
) -> Kernel:
    if what not in OPS and not _is_model(what) and (Path(what).suffix or os.path.isfile(what)):
        given_flags(flags, what)
        if tile or target or emulate:
            raise ArgumentError(f"{what} is already compiled, so --tile, --target and --emulate do not apply")
        if options.weights or options.sizes:
            raise ArgumentError(f"{what} is already compiled, so --weights and --size do not apply")
        return load(what)
    source = source_of(what, flags, options)
    if emulate:
        from ckiree.tools.emulators.kernels import most_faithful

        whole = source.whole_text() if isinstance(source, Model) else source
        return most_faithful(whole, read_tile(tile, source), target or "sm_90a")
    return compilation.compile(source, read_tile(tile, source), target or best_target())


def _is_model(what: str) -> bool:
    return Path(what).suffix.lower() in SUFFIXES
