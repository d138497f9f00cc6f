"""Small kernels against NumPy, and planted faults that the emulator must catch."""

import math

import ml_dtypes
import numpy as np
import pytest
from iree.compiler import ir
from iree.compiler.dialects import arith, llvm
from iree.compiler.dialects import nvvm as nvvm_ops

from ckiree.dialects import nvvm
from ckiree.dialects.control import branch, fold, when
from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import BF16, E4M3, E4M3_FNUZ, E5M2, F16, F32, F64, I8, I32, I64
from ckiree.dialects.values import Value, ir_type, pack, select
from ckiree.lowering.targets import TARGETS
from ckiree.tools.emulators.mlir import EmulationError
from tests.tools.emulation import BARRIERS, emulate, integers


def elementwise(function, result, *inputs, lanes=4):
    """`function` of (dtype, array) pairs, over a whole number of warps."""
    out = np.zeros(len(inputs[0][1]), result.name)

    def body(block):
        at = block.thread * lanes
        values = [(block.buffer(str(i), dtype) + at).load(lanes) for i, (dtype, _) in enumerate(inputs)]
        (block.buffer("out", result) + at).store(function(*values))

    reads = {str(i): np.asarray(array, dtype.name) for i, (dtype, array) in enumerate(inputs)}
    emulate(body, reads, {"out": out}, threads=len(out) // lanes)
    return out


def apply(name, *values):
    result = ir.Operation.create(name, [values[0].ir.type], [value.ir for value in values]).result
    return Value(result, values[0].dtype, values[0].lanes)


SPECIAL = np.array([np.nan, np.inf, -np.inf, 0.0, 0.5, -2.5, 1.0, 3.0], np.float32)
LEFT, RIGHT = np.repeat(SPECIAL, 8), np.tile(SPECIAL, 8)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize(
    ("name", "dtype", "reference"),
    [
        ("arith.divsi", I32, lambda a, b: np.trunc(a / b)),
        ("arith.remsi", I8, lambda a, b: a - b * np.trunc(a / b)),
        ("arith.ceildivsi", I64, lambda a, b: np.ceil(a / b)),
        ("arith.maxsi", I8, np.maximum),
        ("arith.shrsi", I32, lambda a, b: a >> b),
        ("arith.remf", F16, np.fmod),
        ("math.absi", I32, lambda a: abs(a)),
        ("math.erf", F64, lambda a: [math.erf(each) for each in a]),
        ("math.exp2", F32, lambda a: 2.0**a),
    ],
)
def test_elementwise(name, dtype, reference, lanes):
    inputs = [np.arange(-32, 32), np.arange(64) % 5 + 1][
        : getattr(reference, "nin", 0) or reference.__code__.co_argcount
    ]
    out = elementwise(lambda *values: apply(name, *values), dtype, *((dtype, each) for each in inputs), lanes=lanes)
    np.testing.assert_array_equal(out, reference(*inputs))


@pytest.mark.parametrize("predicate", list(arith.CmpFPredicate))
def test_float_comparisons(predicate):
    def compare(left, right):
        return Value(arith.extui(ir_type(I32, 4), arith.cmpf(predicate, left.ir, right.ir)), I32, 4)

    unordered, name = np.isnan(LEFT) | np.isnan(RIGHT), predicate.name
    tests = {"EQ": np.equal, "NE": np.not_equal, "GT": np.greater, "GE": np.greater_equal, "LT": np.less}
    whole = {"AlwaysFalse": False, "AlwaysTrue": True, "ORD": ~unordered, "UNO": unordered}
    expected = whole.get(name, np.where(unordered, name[0] == "U", tests.get(name[1:], np.less_equal)(LEFT, RIGHT)))
    np.testing.assert_array_equal(elementwise(compare, I32, (F32, LEFT), (F32, RIGHT)), expected)


@pytest.mark.parametrize("lanes", [1, 4])
@pytest.mark.parametrize("dtype", [F16, BF16, E4M3, E5M2, E4M3_FNUZ, I8])
def test_conversions(dtype, lanes):
    x = np.random.default_rng(0).normal(0, 20, 128).astype(np.float32)
    out = elementwise(
        lambda value: convert(convert(value, dtype, cuda=True), F32, cuda=True), F32, (F32, x), lanes=lanes
    )
    np.testing.assert_array_equal(out, x.astype(dtype.name).astype(np.float32))


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_divergent_control_flow_and_shuffles(target):
    def body(block):
        @fold(block.thread % 3, block.thread % 7, block.index)
        def total(index, total):
            return branch((index % 2).eq(0), lambda: total + index, lambda: total * 3, like=total)

        (block.buffer("out", I32) + block.index * 128 + block.thread).store(block.scan(total))

    def reference(total, thread):
        for index in range(thread % 3, thread % 7):
            total = total * 3 if index % 2 else total + index
        return total

    out = np.zeros((2, 128), np.int32)
    emulate(body, {}, {"out": out}, target=target, blocks=2, threads=128)
    totals = np.array([[reference(block, thread) for thread in range(128)] for block in range(2)])
    np.testing.assert_array_equal(out, totals.reshape(-1, TARGETS[target].lanes).cumsum(1).reshape(2, -1))


def reverse(*, wait=True, sync=True, lockstep=True):
    """Reverses 128 rows through shared memory, reading zeros for the last eight."""

    def body(block):
        rows = block.shared.cast(F32)
        nvvm.copy_async(
            rows + block.thread * 4, block.buffer("x", F32) + block.thread * 4, 16, valid=block.thread < 120
        )
        nvvm.commit_copies()
        nvvm.wait_for_copies(0 if wait else 1)
        if sync:
            block.sync()
        (block.buffer("out", F32) + block.thread * 4).store((rows + (127 - block.thread) * 4).load(4))

    x, out = integers(F32, 120, 4), np.ones((128, 4), np.float32)
    emulate(body, {"x": x}, {"out": out}, threads=128, lockstep=lockstep)
    return np.array_equal(out[::-1], np.pad(x, ((0, 8), (0, 0))))


def test_asynchronous_copies_need_their_wait_and_barrier():
    assert reverse() and reverse(lockstep=False)
    assert not reverse(wait=False)
    assert not reverse(sync=False, lockstep=False)


def test_copies_arrive_at_a_barrier_and_splitting_warps_repeats_no_write():
    def body(block):
        full, rows, out = block.shared + BARRIERS, block.shared.cast(I32), block.buffer("out", I32) + block.thread
        out.store(out.load() + 100)
        with when(block.thread.eq(0)):
            nvvm.init_barrier(full, 32)
        block.sync()
        with when(block.warp.eq(0)):
            nvvm.wait(full, 0)
            out.store(out.load() + (rows + block.lane).load())
        with when(block.warp.eq(1)):
            nvvm.copy_async(rows + block.lane, block.buffer("x", I32) + block.lane, 4)
            nvvm.arrive_after_copies(full)

    x, out = integers(I32, 32), np.zeros(64, np.int32)
    emulate(body, {"x": x}, {"out": out}, threads=64)
    np.testing.assert_array_equal(out, np.pad(x, (0, 32)) + 100)


def copying(source):
    return lambda block: block.buffer("out", I32).store(source(block)[0])


def half_warp_barrier(block):
    with when(block.lane < 16):
        block.sync()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (copying(lambda block: (block.buffer("x", I32) + block.thread + 1).load()), "llvm.load .* 256 of binding 0"),
        (copying(lambda block: (block.buffer("x", I32) + (block.thread - 1)).load()), "offset -4 of binding 0"),
        (copying(lambda block: block.buffer("empty", I32).load()), "binding 0, which has 0 bytes"),
        (copying(lambda block: (block.shared.cast(I32) + block.thread * 1024).load()), "out of bounds.* shared"),
        (copying(lambda block: (block.buffer("x", I32) + 2).load(4)), "misaligned"),
        (copying(lambda block: nvvm.load_matrices(block.shared + 8, 1)), "misaligned"),
        (copying(lambda block: apply("math.ctlz", block.thread)), "math.ctlz .* not modelled"),
        (lambda block: block.buffer("x", I32).store(block.thread), "read-only"),
        (lambda block: nvvm.wait(block.shared, 0), "not initialised"),
        (lambda block: nvvm.sync_threads(block.warp + 1, 64), "deadlock.*warp 0 .* barrier 1.*warp 1 .* barrier 2"),
        (half_warp_barrier, "only some lanes"),
    ],
)
def test_faults(body, message):
    reads = {"x": np.zeros(64, np.int32), "empty": np.zeros((0, 4), ml_dtypes.bfloat16)}
    with pytest.raises(EmulationError, match=message):
        emulate(body, reads, {"out": np.zeros(1, np.int32)}, threads=64)


def test_exited_warps_leave_the_barrier_and_lanes_may_read_different_buffers():
    def body(block):
        with when(block.warp.eq(0)):
            block.sync()
            address = select(block.lane < 16, block.buffer("x", I32).address, block.buffer("y", I32).address)
            value = type(block.shared).at(address, 1).cast(I32).load()
            (block.buffer("out", I32) + block.lane * 2).store(pack([value, value // block.index]))

    out = np.zeros((32, 2), np.int32)
    emulate(body, {"x": np.array(5, np.int32), "y": np.array(7, np.int32)}, {"out": out}, threads=64)
    np.testing.assert_array_equal(out[:, 0], [5] * 16 + [7] * 16)


def test_ballots_and_atomics_in_a_short_warp():
    def body(block):
        out = block.buffer("out", I32)
        votes = nvvm_ops.vote_sync(nvvm.i32(-1), (block.lane % 2).eq(1).ir, nvvm_ops.VoteSyncKind.ballot)
        (out + block.warp).store(Value(votes, I32))
        llvm.atomicrmw(llvm.AtomicBinOp.add, (out + 2).ir, block.thread.ir, llvm.AtomicOrdering.monotonic)

    out = np.zeros(3, np.uint32)
    emulate(body, {}, {"out": out}, threads=40)
    assert out.tolist() == [0xAAAAAAAA, 0xAA, sum(range(40))]


@pytest.mark.parametrize(("name", "reference"), [("ex2.approx.ftz.f32", np.exp2), ("rcp.approx.ftz.f", np.reciprocal)])
def test_intrinsics(name, reference):
    def call(value):
        return Value(llvm.call_intrinsic(value.ir.type, f"llvm.nvvm.{name}", [value.ir], [], []), F32)

    with np.errstate(divide="ignore"):
        np.testing.assert_array_equal(elementwise(call, F32, (F32, LEFT), lanes=1), reference(LEFT))
