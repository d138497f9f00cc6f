"""Finds the kernels of a lowered module, and runs them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from iree.compiler import ir, passmanager

from ckiree.dialects.attributes import new_context, read
from ckiree.errors import ArgumentError
from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.launch import Executable, GridRun
from ckiree.tools.emulators.mlir.memory import Region, buffer_base
from ckiree.tools.emulators.mlir.translate import Translation


class Program:
    """The GPU executables of a lowered module. Its host functions are ignored."""

    def __init__(self, lowered: str) -> None:
        with new_context():
            self._module = ir.Module.parse(lowered)
            kernels = map(_kernel, _children(self._module.operation, "hal.executable.source"))
            self._kernels = {each.name: each for each in kernels}

    def run(
        self,
        name: str,
        buffers: Sequence[np.ndarray],
        constants: Sequence[int] = (),
        *,
        blocks: int | None = None,
        lockstep: bool = True,
    ) -> None:
        """Runs an executable on its bindings, which are updated in place. A run-time grid needs its `blocks`.

        Warps that wait for the same things run in lockstep, which hides a missing barrier between them.
        Without `lockstep` each warp runs alone from one wait to the next, several times more slowly.
        """
        kernel = self._kernels[name] if blocks is None else replace(self._kernels[name], blocks=blocks)
        if not all(buffer.flags.c_contiguous for buffer in buffers):
            raise ArgumentError("the emulator's buffers must be C-contiguous")
        if (len(buffers), len(constants)) != (len(kernel.writable), kernel.constants):
            raise ArgumentError(
                f"{name} takes {len(kernel.writable)} buffers and {kernel.constants} constants, "
                f"not {len(buffers)} and {len(constants)}"
            )
        regions = [
            Region(f"binding {number}", buffer_base(number), buffer.reshape(-1).view(np.uint8), writable=writable)
            for number, (buffer, writable) in enumerate(zip(buffers, kernel.writable))
        ]
        with np.errstate(all="ignore"):
            GridRun(kernel, regions, np.array(constants, np.int64).astype(np.uint32), lockstep=lockstep).run()


def _children(parent: ir.Operation, name: str) -> Iterator[ir.Operation]:
    return (view.operation for view in parent.regions[0].blocks[0].operations if view.operation.name == name)


def _kernel(source: ir.Operation) -> Executable:
    (export,), (module,) = _children(source, "hal.executable.export"), _children(source, "builtin.module")
    (function,) = _children(module, "func.func")
    name, layout = read(function.attributes, "sym_name"), str(export.attributes["layout"])
    launch = re.search(
        r"workgroup_size = \[(\d+), 1, 1\] subgroup_size = (\d+)", str(function.attributes["translation_info"])
    )
    if launch is None:
        raise EmulationError(f"{name} is not a GPU kernel")
    (counts,) = _children(export, "hal.return")
    allocations = [alloc.results[0].type.shape[0] for alloc in _children(function, "memref.alloc")]
    if len(allocations) > 1:
        raise EmulationError(f"{name} has several shared allocations, which is not modelled")
    # Builders repeat their index arithmetic freely. Neither pass brings in an op that was not there.
    passmanager.PassManager.parse("func.func(cse,loop-invariant-code-motion)").run(function)
    return Executable(
        name=name,
        code=Translation(function),
        blocks=0 if isinstance(grid := counts.operands[0].owner, ir.Block) else read(grid.attributes, "value"),
        threads=int(launch[1]),
        lanes=int(launch[2]),
        cluster=read(function.attributes, "nvvm.cluster_dim", [1])[0],
        shared_bytes=sum(allocations),
        writable=tuple("ReadOnly" not in binding for binding in re.findall(r"binding<(.*?)>", layout)),
        constants=int(count[1]) if (count := re.search(r"constants = (\d+)", layout)) else 0,
    )
