"""Rules for a thread's place in the launch, and for exchanges between the lanes of a warp."""

from collections.abc import Callable
from functools import cache

import numpy as np

from ckiree.tools.emulators.mlir.lanes import Mask, Value, settle, spread
from ckiree.tools.emulators.mlir.memory import buffer_base, in_block
from ckiree.tools.emulators.mlir.operation import Op, Rules, acting, ignored
from ckiree.tools.emulators.mlir.threads import Strand

_SOURCE_LANES = {"idx": lambda lane, offset: offset, "xor": np.bitwise_xor, "up": np.subtract, "down": np.add}


@cache
def places(threads: int, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """The lane of each thread of a strand, and the position of its warp's first thread."""
    lane = np.arange(threads, dtype=np.uint32) % lanes
    return lane, np.arange(threads) - lane


def _shuffle(strand: Strand, mask: Mask, value: Value, offset: Value, width: Value, source_of: Callable) -> Value:
    strand.require_whole_warps(mask)
    lane, first = places(strand.threads, strand.lanes)
    source = source_of(lane, offset)
    valid = source < width
    if value.ndim:
        value = settle(value[first + np.where(valid, source, lane)])
    return value, valid


def _data_parallel(op: Op) -> str:
    control = op.get("dppCtrl")
    op.require(op.get("rowMask") == op.get("bankMask") == 15, "a mask of rows or banks")
    op.require(control < 0x100 or 0x120 < control < 0x130, "a control other than quad_perm or row_ror")

    def source_of(lane: np.ndarray, _: Value) -> np.ndarray:
        if control < 0x100:
            return lane - lane % 4 + (control >> 2 * (lane % 4) & 3)
        return lane - lane % 16 + (lane + 16 - control % 16) % 16

    return op.act(lambda strand, mask, value: _shuffle(strand, mask, value, 0, 64, source_of)[0], op.arguments[1])


def _elect(strand: Strand, mask: Mask) -> Value:
    strand.require_whole_warps(mask)
    return places(strand.threads, strand.lanes)[0] == 0


def _ballot(strand: Strand, mask: Mask, condition: Value, result: type) -> Value:
    votes = np.packbits(spread(condition, strand.threads) & mask, bitorder="little").view(f"<u{strand.lanes // 8}")
    return settle(votes.astype(result).repeat(strand.lanes))


def _vote(op: Op) -> str:
    op.require(op.keyword("kind") == "ballot", f"the vote {op.keyword('kind')}")
    return op.act(_ballot, op.arguments[1], np.uint32)


def _thread(op: Op) -> str:
    op.require(op.keyword("dimension") == "x", "a block of several dimensions")
    return "thread"


def _block(op: Op) -> str:
    op.require(op.get("dimension") == 0, "a grid of several dimensions")
    return op.act(lambda strand, mask: np.uint64(strand.block.index))


RULES: Rules = {
    "gpu.thread_id": _thread,
    "hal.interface.workgroup.id": _block,
    "hal.interface.constant.load": lambda op: f"constants[{op.get('ordinal')}]",
    "hal.interface.binding.subspan": lambda op: op.source(np.int64(buffer_base(op.get("binding")))),
    "memref.alloc": lambda op: "shared",
    "memref.extract_aligned_pointer_as_index": lambda op: op.call(np.uint64, *op.arguments),
    "nvvm.read.ptx.sreg.cluster.ctarank": lambda op: "rank",
    "nvvm.mapa": lambda op: op.call(in_block, *op.arguments),
    "gpu.shuffle": lambda op: op.act(_shuffle, *op.arguments, _SOURCE_LANES[op.keyword("mode")]),
    "rocdl.update.dpp": _data_parallel,
    **dict.fromkeys(("gpu.ballot", "rocdl.ballot"), lambda op: op.act(_ballot, *op.arguments, op.result.element)),
    "nvvm.vote.sync": _vote,
    "nvvm.elect.sync": acting(_elect),
    "nvvm.bar.warp.sync": lambda op: op.act(Strand.require_whole_warps),
    # Hints, which change only the speed.
    **dict.fromkeys(("nvvm.setmaxregister", "nvvm.griddepcontrol", "llvm.intr.assume"), ignored),
    **dict.fromkeys(("amdgpu.sched_barrier", "rocdl.sched.barrier", "rocdl.s.setprio"), ignored),
}
