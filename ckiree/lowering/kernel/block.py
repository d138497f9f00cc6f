"""What the body of a dispatch sees: its place in the grid, its buffers, and its neighbouring threads."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from iree.compiler.dialects import gpu, nvvm

from ckiree.dialects import amdgpu
from ckiree.dialects.dtypes import BOOL, I32, INTEGERS, DType
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Int, Value, pack, select, value_of
from ckiree.lowering.kernel.scope import Scope
from ckiree.lowering.targets import Target


@dataclass(frozen=True, kw_only=True)
class Block:
    """On the CPU a block is one task with one thread, and its shared memory is scratch."""

    target: Target
    index: Value
    thread: Int
    lane: Int
    warp: Int
    shared: Pointer
    buffers: Mapping[str, Pointer]

    def buffer(self, name: str, dtype: DType) -> Pointer:
        return self.buffers[name].cast(dtype)

    @cached_property
    def scope(self) -> Scope:
        return Scope(self.target, self.buffer, {})

    def sync(self) -> None:
        """Waits for all threads of the block, and for their writes to shared memory."""
        if self.target.is_cuda:
            nvvm.barrier()
        elif not self.target.is_cpu:
            amdgpu.lds_barrier()

    def from_lane(self, value: Int, lane: Int) -> Int:
        """`value` as another lane of the warp has it. Every lane must call this."""
        if self.target.lanes == 1 or not isinstance(value, Value):
            return value
        return self._shuffle(value, lane, gpu.ShuffleMode.IDX)

    def from_opposite_lane(self, value: Value, mask: int) -> Value:
        """`value` as lane `self.lane ^ mask` has it."""
        return self._shuffle(value, mask, gpu.ShuffleMode.XOR)

    def _shuffle(self, value: Value, argument: Int, mode: gpu.ShuffleMode) -> Value:
        if value.dtype.bits * value.lanes % 32:
            if value.lanes > 1:
                return pack([self._shuffle(element, argument, mode) for element in value.elements()])
            bits = value if value.dtype == BOOL else value.bitcast(INTEGERS[value.dtype.bits])
            return self._shuffle(bits.resize(I32), argument, mode).resize(bits.dtype).bitcast(value.dtype)
        is_xor_on_amd = mode == gpu.ShuffleMode.XOR and not self.target.is_cuda
        if is_xor_on_amd and isinstance(argument, int) and argument in amdgpu.XOR_CONTROLS:
            moved = [amdgpu.from_opposite_lane(word, argument) for word in value.bitcast(I32).elements()]
            return pack(moved).bitcast(value.dtype)
        operands = value_of(argument, I32).ir, value_of(self.target.lanes).ir
        words = [gpu.ShuffleOp(word.ir, *operands, mode).results[0] for word in value.bitcast(I32).elements()]
        return pack([Value(word, I32) for word in words]).bitcast(value.dtype)

    def scan(self, value: Value, *, maximum: bool = False) -> Value:
        """The sum, or the maximum, of `value` over this lane and those below it."""
        distance = 1
        while distance < self.target.lanes:
            below = self.from_lane(value, self.lane - distance & self.target.lanes - 1)
            combined = select(below > value, below, value) if maximum else below + value
            value = select(self.lane >= distance, combined, value)
            distance *= 2
        return value
