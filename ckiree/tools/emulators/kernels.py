"""Kernels for a GPU target that run in an emulator, on NumPy arrays."""

from collections.abc import Callable
from itertools import islice, takewhile
from typing import cast

import numpy as np

from ckiree.compilation import AnyTile, lowered
from ckiree.errors import ArgumentError
from ckiree.lowering.module.backend import assembly
from ckiree.lowering.module.driver import Lowered
from ckiree.lowering.targets import find_target
from ckiree.ops.problem import Problem
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.launcher import Run
from ckiree.runtime.manifest import Launch, Manifest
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
    _require_direct(module.manifest)
    program = Program(module.text)

    def run(launch: Launch, buffers: list[Array], sizes: list[int]) -> None:
        program.run(launch.name, buffers, sizes, blocks=cast(int, launch.blocks), lockstep=lockstep)

    return Kernel(module.manifest, executor=_Emulator(run, module))


def emulated_assembly(problem: Problem | str, tile: AnyTile | None = None, target: str = "gfx942") -> Kernel:
    """Compiles for a CDNA target. The kernel runs the assembly that IREE's compiler produced."""
    found = find_target(target)
    if found.name not in cdna.TARGETS:
        raise ArgumentError(f"assembly is emulated for {', '.join(cdna.TARGETS)}, not for {found.name}")
    if isinstance(problem, Problem) and not problem.has_run_time_sizes:
        _require_small(problem)
    module = lowered(problem, tile, found)
    _require_direct(module.manifest)
    program = cdna.Program("\n".join(assembly(module.text, found)), found.name)

    def run(launch: Launch, buffers: list[Array], sizes: list[int]) -> None:
        program.run(launch, buffers, sizes, inputs=len(list(takewhile(is_input, launch.buffers))))

    is_input = range(len(module.manifest.inputs)).__contains__
    return AssemblyKernel(module.manifest, _Emulator(run, module), program)


class AssemblyKernel(Kernel):
    def __init__(self, manifest: Manifest, emulator: "_Emulator", program: cdna.Program) -> None:
        super().__init__(manifest, executor=emulator)
        self._program = program

    @property
    def conflict_share(self) -> float | None:
        """Of the cycles that LDS has spent on the loops that multiply, those that bank conflicts added."""
        uses = self._program.lds.values()
        cycles = sum(each.cycles for each in uses)
        return sum(each.conflicts for each in uses) / cycles if cycles else None


def most_faithful(problem: Problem | str, tile: AnyTile | None, target: str) -> Kernel:
    """The assembly where there is an emulator for it, and otherwise the lowered MLIR."""
    return (emulated_assembly if find_target(target).name in cdna.TARGETS else emulated)(problem, tile, target)


def _require_small(problem: Problem) -> None:
    elements = moved_elements(problem)
    for count, most, unit in ((problem.flops, _MOST_FLOPS, "operations"), (elements, _MOST_ELEMENTS, "elements")):
        if count > most:
            raise ArgumentError(f"a problem of {count:.3g} {unit} is too large to emulate; the most is {most:.3g}")


def _require_direct(manifest: Manifest) -> None:
    if manifest.direct is None:
        causes = "".join(f" for {each.op}, since {each.reason}" for each in manifest.left_to_iree[:1])
        raise ArgumentError(f"the emulator runs ckiree's own schedules, and this module needs IREE's pipelines{causes}")


class _Emulator:
    def __init__(self, run: Callable[[Launch, list[Array], list[int]], None], module: Lowered) -> None:
        manifest = module.manifest
        assert manifest.direct
        self._run, self._direct = run, manifest.direct
        self._constants = [
            np.frombuffer(each.data(module.constants), np.uint8).copy() for each in self._direct.constants
        ]
        self._orders = [argument.order for argument in manifest.inputs + manifest.outputs]

    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        if space is not HOST:
            raise ArgumentError(f"the emulator takes arrays on the CPU, not on {space}")

        def run(inputs: list[Array], outputs: list[Array]) -> list[Array]:
            buffers = [array.transpose(order) for array, order in zip(inputs + outputs, self._orders)] + self._constants
            # All ones is NaN in most float types, which exposes a read of what was never written.
            buffers += [np.full(size, 0xFF, np.uint8) for size in self._direct.scratch_bytes(sizes)]
            for output, order in zip(outputs, self._orders[len(inputs) :]):
                if not any(output is array for array in inputs):
                    output.transpose(order).reshape(-1).view(np.uint8).fill(0xFF)
            words = (word & 0xFFFFFFFF for word in self._direct.words(sizes))
            for each, blocks in zip(self._direct.launches, self._direct.blocks(sizes)):
                arrays = [buffers[number] for number in each.buffers]
                self._run(each.with_blocks(blocks), arrays, list(islice(words, len(each.sizes))))
            return outputs

        return run
