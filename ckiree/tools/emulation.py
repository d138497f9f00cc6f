"""Kernels for a GPU target that run in the emulator, on NumPy arrays."""

import numpy as np

from ckiree.compilation import AnyTile, lowered
from ckiree.errors import ArgumentError
from ckiree.lowering.targets import find_target
from ckiree.ops.problem import Problem
from ckiree.runtime.calls import Run
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.manifest import Manifest
from ckiree.runtime.spaces import HOST, Array, Space
from ckiree.tools.emulator import Program


def emulated(
    problem: Problem | str, tile: AnyTile | None = None, target: str = "sm_90a", *, lockstep: bool = True
) -> Kernel:
    """Like `compile`, but IREE's compiler does not run. `lockstep` is as in `Program.run`."""
    found = find_target(target)
    if found.is_cpu:
        raise ArgumentError("the emulator runs GPU kernels; give a target such as sm_90a or gfx942")
    module = lowered(problem, tile, found)
    return Kernel(module.manifest, executor=_Emulator(module.text, module.manifest, lockstep))


class _Emulator:
    def __init__(self, text: str, manifest: Manifest, lockstep: bool) -> None:
        if manifest.direct is None:
            raise ArgumentError("the emulator runs ckiree's own schedules, and this module needs IREE's pipelines")
        self._program, self._direct, self._lockstep = Program(text), manifest.direct, lockstep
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
            self._program.run(buffers, [sizes[name] for name in self._direct.sizes], lockstep=self._lockstep)
            return outputs

        return run
