"""AMD instructions that have no portable form."""

from iree.compiler import ir
from iree.compiler.dialects import amdgpu, llvm, rocdl

from ckiree.dialects.dtypes import I16, I32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Value, ir_type

# The DPP control that gives each lane the value of lane ^ mask: two permutations of four lanes, and a rotation of 16.
XOR_CONTROLS = {1: 0b10_11_00_01, 2: 0b01_00_11_10, 8: 0x128}
_ALL = 0xF  # As a mask of rows, or of banks.


def lds_barrier() -> None:
    """A barrier that leaves loads from global memory in flight."""
    amdgpu.lds_barrier()


def keep_order() -> None:
    """LLVM's scheduler moves no instruction across this point."""
    rocdl.sched_barrier(ir.Attribute.parse("#rocdl.sched_group_mask<none>"))


def pinned(value: Value) -> Value:
    """The same whole registers, which LLVM must fill before this point and cannot use until after it."""
    words = value.bitcast(I32)
    same = llvm.inline_asm(words.ir.type, [words.ir], "", "=v,0", has_side_effects=True)
    return Value(same, I32, words.lanes).bitcast(value.dtype)


def load_transposed(place: Pointer) -> Value:
    """Each 16 lanes point at 4 rows of 16 elements of 16 bits, with 4 lanes to a row. Each gets one column of those."""
    return Value(rocdl.ds_read_tr16_b64_(ir_type(I16, 4), place.ir), I16, 4).bitcast(place.dtype)


def load_to_lds(first: Pointer, source: Pointer, size: int) -> None:
    """Starts a copy of `size` bytes for each lane, to `first + lane * size`. All lanes give the same `first`."""
    rocdl.load_async_to_lds(source.ir, first.ir, size, 0)


def wait_for_loads() -> None:
    amdgpu.memory_counter_wait(load=0)


def from_opposite_lane(word: Value, mask: int) -> Value:
    """Unlike a shuffle, this needs no trip to the LDS unit, and LLVM can fold it into the arithmetic that follows."""
    return Value(rocdl.update_dpp(word.ir.type, word.ir, word.ir, XOR_CONTROLS[mask], _ALL, _ALL, True), word.dtype)
