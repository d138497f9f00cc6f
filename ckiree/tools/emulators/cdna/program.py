"""Launches a module's kernels as IREE's HIP driver does: the buffers' addresses, then the push constants."""

import struct
from collections.abc import Sequence

import numpy as np

from ckiree.errors import ArgumentError
from ckiree.runtime.manifest import Launch
from ckiree.tools.emulators.cdna.accesses import PRIVATE_BASE
from ckiree.tools.emulators.cdna.assembly import EXEC, listings
from ckiree.tools.emulators.cdna.banks import LdsUse
from ckiree.tools.emulators.cdna.code import Code
from ckiree.tools.emulators.cdna.memory import POISON, GlobalMemory, Region, base_address
from ckiree.tools.emulators.cdna.waves import LANE, LANES, Waves
from ckiree.tools.emulators.errors import EmulationError

TARGETS = ("gfx90a", "gfx942", "gfx950")
_BLOCKS_AT_ONCE = 128
# Work counts an instruction once for each block, plus this for the cost of calling NumPy at all.
_CALL_WORK = 32
_MOST_WORK = 300_000_000
_ARGUMENT_LINE = 64  # LLVM may widen the load of the last argument.
# The only values that are modelled: round to even, keep denormals, and a one-dimensional grid.
_MODES = {
    "float_round_mode_32": 0,
    "float_round_mode_16_64": 0,
    "float_denorm_mode_32": 3,
    "float_denorm_mode_16_64": 3,
    "fp16_overflow": 0,
    "user_sgpr_dispatch_ptr": 0,
    "user_sgpr_queue_ptr": 0,
    "user_sgpr_dispatch_id": 0,
    "system_sgpr_workgroup_id_x": 1,
    "system_sgpr_workgroup_id_y": 0,
    "system_sgpr_workgroup_id_z": 0,
}


class Program:
    """The kernels in `assembly`."""

    def __init__(self, assembly: str, target: str) -> None:
        self._codes = {listing.name: Code(listing) for listing in listings(assembly, target)}
        for name, code in self._codes.items():
            for mode, value in _MODES.items():
                if code.listing.settings[mode] != value:
                    raise EmulationError(f"{name}: {mode} is modelled only as {value}")

    @property
    def lds(self) -> dict[str, LdsUse]:
        """By kernel, over all runs so far."""
        return {name: code.lds for name, code in self._codes.items()}

    def run(
        self, launch: Launch, buffers: Sequence[np.ndarray], constants: Sequence[int] = (), *, inputs: int = 0
    ) -> None:
        """Runs a kernel on its buffers, which are updated in place. It may not write the first `inputs`."""
        if not all(buffer.flags.c_contiguous for buffer in buffers):
            raise ArgumentError("the emulator's buffers must be C-contiguous")
        addresses, code = [base_address(number + 1) for number in range(len(buffers))], self._codes[launch.name]
        arguments = struct.pack(f"<{len(buffers)}Q{len(constants)}I", *addresses, *constants)
        if (size := code.listing.settings["kernarg_size"]) != len(arguments):
            raise ArgumentError(f"{launch.name} takes {size} bytes of arguments, not {len(arguments)}")
        padded = np.frombuffer(arguments + bytes([POISON] * (-len(arguments) % _ARGUMENT_LINE)), np.uint8)
        regions = [Region("the kernel arguments", padded[None], writable=False)] + [
            Region(f"binding {number}", buffer.reshape(-1).view(np.uint8)[None], writable=number >= inputs)
            for number, buffer in enumerate(buffers)
        ]
        memory = GlobalMemory(regions)
        assert isinstance(launch.blocks, int)
        for first in range(0, launch.blocks, _BLOCKS_AT_ONCE):
            with np.errstate(all="ignore"):
                _run_blocks(code, launch, np.arange(first, min(first + _BLOCKS_AT_ONCE, launch.blocks)), memory)


def _run_blocks(code: Code, launch: Launch, blocks: np.ndarray, memory: GlobalMemory) -> None:
    """Each wave of a block runs alone up to its next barrier, the order most likely to expose a missing one."""
    settings = code.listing.settings
    shared = Region.poisoned("LDS", len(blocks), settings["group_segment_fixed_size"])
    # These blocks get only their share of the limit, so that a large grid is refused early.
    assert isinstance(launch.blocks, int)
    allowance = _MOST_WORK // -(-launch.blocks // _BLOCKS_AT_ONCE) // (len(blocks) + _CALL_WORK)

    def spend(instructions: int) -> None:
        nonlocal allowance
        allowance -= instructions
        if allowance < 0:
            raise EmulationError(f"{launch.name} runs too many instructions to emulate; use a smaller problem")

    running = []
    for first in range(0, launch.threads, LANES):
        waves = Waves(settings, memory, shared)
        _initialise(waves, settings, blocks, first + LANE, launch.threads)
        running.append(code.advance(waves, spend))
    while running:
        running = [each for each in running if next(each, False)]


def _initialise(waves: Waves, settings: dict[str, int], blocks: np.ndarray, thread: np.ndarray, threads: int) -> None:
    """Arguments are not preloaded: a kernel that asks for that begins with code that loads them itself."""
    scalars, next_free = waves.files["s"][..., 0], settings["user_sgpr_count"]
    pointer = 0
    if settings.get("user_sgpr_private_segment_buffer"):
        scalars[0], pointer = PRIVATE_BASE, 4
    scalars[pointer + 1], scalars[pointer] = divmod(base_address(0), 1 << 32)
    scalars[next_free] = blocks
    if settings.get("system_sgpr_private_segment_wavefront_offset"):
        scalars[next_free + 1] = 0  # Every wave has scratch of its own.
    waves.files["v"][0] = thread
    waves.set_mask(EXEC, thread < threads)
