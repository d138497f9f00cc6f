"""The runner behind every command: one kernel on samples or on files, checked and timed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckiree import compilation
from ckiree.errors import ArgumentError, CkireeError
from ckiree.lowering.targets import find_target
from ckiree.ops import Reduce
from ckiree.ops.problem import ArrayType, Problem
from ckiree.ops.reference import mismatch
from ckiree.ops.samples import sample_array, sample_inputs, sample_out
from ckiree.runtime.devices import best_target, host_bytes
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.vm import VmExecutor
from ckiree.tools.clock import Clock, blocking_us
from ckiree.tools.problems import moved_bytes, moved_elements
from ckiree.tools.reading import read_array, write_array

Check = Callable[..., str | None]  # Called as `mismatch` is.
# Host memory for each element: drawing samples passes through f32, and the reference keeps several f64 copies.
_UNCHECKED_BYTES, _CHECKED_BYTES = 8, 32


@dataclass(frozen=True)
class Outcome:
    kernel: Kernel
    inputs: list[Any]
    results: Sequence[np.ndarray]
    record: dict[str, Any]

    def require_right(self) -> None:
        if "mismatch" in self.record:
            raise CkireeError(self.record["mismatch"])


def chosen_target(given: str | None) -> str:
    return find_target(given or best_target()).name


def present_target(given: str | None, *, or_earlier: bool = False) -> str:
    """The chosen target, which this machine must have. Every NVIDIA GPU that we know also runs sm_80's code."""
    earlier = ["sm_80"] * (or_earlier and best_target().startswith("sm_"))
    if (target := chosen_target(given)) not in ("cpu", best_target(), *earlier):
        raise ArgumentError(f"this machine's device is {best_target()}, so it cannot time {target}")
    return target


def trial(
    problem: Problem,
    tile: compilation.AnyTile | None,
    target: str | None,
    *,
    check: Check | None,
    clock: Clock | None,
    fill: Callable[[Problem], list[Any]] = sample_inputs,
) -> Outcome:
    """Compiles a problem, and runs it on the inputs that `fill` makes."""
    require_memory(problem, checked=check is not None)
    kernel = compilation.compile(problem, tile, chosen_target(target))
    return _execute(kernel, problem, fill(problem), sample_out(problem), check, clock)


def run(
    kernel: Kernel, problem: Problem | None, input_paths: Sequence[str] = (), output_paths: Sequence[str] = ()
) -> dict[str, Any]:
    """A record of the run. Samples of a `problem` are checked against NumPy; an emulated kernel is not timed."""
    if input_paths:
        problem, (inputs, old) = None, _from_files(kernel, input_paths)
    elif problem:
        require_memory(problem, checked=True)
        inputs, old = sample_inputs(problem), sample_out(problem)
    else:
        inputs, old = _from_signature(kernel)
    clock = functools.partial(blocking_us, seconds=0.2) if kernel.binary else None
    outcome = _execute(kernel, problem, inputs, old, mismatch, clock)
    if output_paths and len(output_paths) != len(outcome.results):
        raise ArgumentError(f"--output was given {len(output_paths)} times, for {len(outcome.results)} results")
    for path, array in zip(output_paths, outcome.results):
        write_array(path, array)
    return outcome.record


def require_memory(problem: Problem, *, checked: bool) -> None:
    elements = moved_elements(problem)
    needed = elements * (_CHECKED_BYTES if checked else _UNCHECKED_BYTES)
    present = host_bytes()
    if needed > present:
        raise ArgumentError(
            f"{'checking' if checked else 'running'} a problem of {elements} elements needs about "
            f"{needed / 2**30:.0f} GiB of memory, and this machine has {present / 2**30:.0f}"
        )


def _execute(
    kernel: Kernel, problem: Problem | None, inputs: list[Any], old: Any, check: Check | None, clock: Clock | None
) -> Outcome:
    def call(through: Kernel) -> Any:
        out = [array.copy() for array in old] if isinstance(old, list) else old if old is None else old.copy()
        return through(*inputs, out=out)

    result = call(kernel)
    record: dict[str, Any] = {"target": kernel.manifest.target, "emulated": not kernel.binary}
    if (share := getattr(kernel, "conflict_share", None)) is not None:
        record["lds_conflict_share"] = share
    if clock:

        def timed(invoke: Any) -> None:
            record["ms"] = clock(invoke) / 1e3

        call(Kernel(kernel.manifest, kernel.binary, VmExecutor(kernel.binary, kernel.manifest, timed)))
    if problem and clock:
        record |= {} if isinstance(problem, Reduce) else {"tflops": problem.flops / 1e9 / record["ms"]}
        record["gb_per_s"] = moved_bytes(problem) / 1e6 / record["ms"]
    if problem and check:
        cause = check(problem, result, *inputs, out=old)
        record |= {"valid": cause is None} | ({"mismatch": cause} if cause else {})
    return Outcome(kernel, inputs, result if isinstance(result, list | tuple) else [result], record)


def report(record: dict[str, Any]) -> list[str]:
    """CK's lines for a record."""
    units = {"ms": "ms", "tflops": "TFlops", "gb_per_s": "GB/s"}
    figures = [f"{record[key]:.4g} {unit}" for key, unit in units.items() if key in record]
    lines = [f"Perf: {', '.join(figures)}"] if figures else []
    if "lds_conflict_share" in record:
        lines.append(f"LDS bank conflicts: {record['lds_conflict_share']:.1%} of the main loop's LDS cycles")
    return lines + ([f"valid:{'y' if record['valid'] else 'n'}"] if "valid" in record else [])


def _from_files(kernel: Kernel, paths: Sequence[str]) -> tuple[list[Any], Any]:
    """The inputs, and the old values of the output. A list's files are all its a, then all its b, and so on."""
    names = [*kernel.input_names, *["out"] * kernel.reads_out]
    dtypes = {argument.name: argument.dtype for argument in kernel.manifest.inputs}
    groups = max(1, len(paths) // len(names)) if kernel.takes_lists else 1
    if len(paths) != groups * len(names):
        each = " for every group" if kernel.takes_lists else ""
        raise ArgumentError(f"--input was given {len(paths)} times; this kernel takes {', '.join(names)}{each}")
    arrays: dict[str, Any] = {}
    for number, name in enumerate(names):
        group = [read_array(path, dtypes[name]) for path in paths[number * groups : (number + 1) * groups]]
        arrays[name] = group if kernel.takes_lists else group[0]
    return [arrays[name] for name in kernel.input_names], arrays.get("out")


def _from_signature(kernel: Kernel) -> tuple[list[Any], Any]:
    random, arrays = np.random.default_rng(0), {}
    for argument in kernel.manifest.inputs:
        if any(isinstance(size, str) for size in argument.shape):
            raise ArgumentError(f"{argument.name} has run-time sizes, so give each input with --input")
        array = ArrayType(tuple(map(int, argument.shape)), argument.dtype, argument.order)
        arrays[argument.name] = sample_array(array, random)
    return [arrays[name] for name in kernel.input_names], arrays.get("out")
