"""Kernels for a GPU target that run in an emulator, on NumPy arrays."""

import functools
from collections.abc import Callable

import numpy as np

from ckiree.compilation import AnyTile, lowered
from ckiree.errors import ArgumentError
from ckiree.lowering.module.backend import assembly
from ckiree.lowering.targets import find_target
from ckiree.ops.problem import Problem
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.launcher import Run
from ckiree.runtime.manifest import LaunchList, Manifest
from ckiree.runtime.spaces import HOST, Array, Space
from ckiree.tools.emulators import cdna
from ckiree.tools.emulators.mlir import Program
from ckiree.tools.problems import moved_elements

_MOST_FLOPS, _MOST_ELEMENTS = 50 * 10**9, 100 * 10**6


def emulated(
    problem: Problem | str, tile: AnyTile | None = None, target: str = "sm_90a", *, lockstep: bool = True
) -> Kernel:
    """Like `compile`, but IREE's compiler does not run. `lockstep` is as in `Program.run`."""
    found = find_target(target)
    if found.is_cpu:
        raise ArgumentError("the emulator runs GPU kernels; give a target such as sm_90a or gfx942")
    module = lowered(problem, tile, found)
    direct = _direct(module.manifest)
    run = functools.partial(Program(module.text).run, lockstep=lockstep)
    return Kernel(module.manifest, executor=_Emulator(run, module.manifest, direct))


def emulated_assembly(problem: Problem | str, tile: AnyTile | None = None, target: str = "gfx942") -> Kernel:
    """Compiles for a CDNA target. The kernel runs the assembly that IREE's compiler produced."""
    found = find_target(target)
    if found.name not in cdna.TARGETS:
        raise ArgumentError(f"assembly is emulated for {', '.join(cdna.TARGETS)}, not for {found.name}")
    if isinstance(problem, Problem):
        _require_small(problem)
    module = lowered(problem, tile, found)
    direct, text = _direct(module.manifest), "\n".join(assembly(module.text, found))
    program = cdna.Program(text, found.name, direct.launches, len(module.manifest.inputs))
    return Kernel(module.manifest, executor=_Emulator(program.run, module.manifest, direct))


def most_faithful(problem: Problem | str, tile: AnyTile | None, target: str) -> Kernel:
    """The assembly where there is an emulator for it, and otherwise the lowered MLIR."""
    return (emulated_assembly if find_target(target).name in cdna.TARGETS else emulated)(problem, tile, target)


def _require_small(problem: Problem) -> None:
    elements = moved_elements(problem)
    for count, most, unit in ((problem.flops, _MOST_FLOPS, "operations"), (elements, _MOST_ELEMENTS, "elements")):
        if count > most:
            raise ArgumentError(f"a problem of {count:.3g} {unit} is too large to emulate; the most is {most:.3g}")


def _direct(manifest: Manifest) -> LaunchList:
    if manifest.direct is None:
        raise ArgumentError("the emulator runs ckiree's own schedules, and this module needs IREE's pipelines")
    return manifest.direct


class _Emulator:
    def __init__(self, run: Callable[[list[Array], list[int]], None], manifest: Manifest, direct: LaunchList) -> None:
        self._run, self._direct = run, direct
        self._orders = [argument.order for argument in manifest.inputs + manifest.outputs]

    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        if space is not HOST:
            raise ArgumentError(f"the emulator takes arrays on the CPU, not on {space}")

        def run(inputs: list[Array], outputs: list[Array]) -> list[Array]:
            buffers = [array.transpose(order) for array, order in zip(inputs + outputs, self._orders)]
            # All ones is NaN in most float types, which exposes a read of what was never written.
            buffers += [np.full(size, 0xFF, np.uint8) for size in self._direct.scratch_bytes(sizes)]
            for output, order in zip(outputs, self._orders[len(inputs) :]):
                if not any(output is array for array in inputs):
                    output.transpose(order).reshape(-1).view(np.uint8).fill(0xFF)
            self._run(buffers, [sizes[name] for name in self._direct.sizes])
            return outputs

        return run
