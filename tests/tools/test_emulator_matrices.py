"""The emulator's matrix instructions, and the copies that feed them."""

import math

import numpy as np
import pytest
from iree.compiler import ir
from iree.compiler.dialects import amdgpu, arith
from iree.compiler.dialects import nvvm as nvvm_ops

from ckiree.dialects import nvvm, tma, wgmma
from ckiree.dialects.control import fold, loop, when
from ckiree.dialects.dtypes import BF16, E4M3_FNUZ, F16, F32, F64, I8, I32, I64, sum_type
from ckiree.dialects.values import Value, constant, ir_type
from ckiree.lowering.targets import TARGETS
from ckiree.tools.emulators.mlir import EmulationError
from tests.tools.emulation import BARRIERS, emulate, integers, product


def store_sums(block, sums, pointer, columns):
    for index, register in enumerate(wgmma.registers(sums)):
        (pointer + wgmma.row(block.thread, index) * columns + wgmma.column(block.thread, index)).store(register)


def tile_of(matrix, row_bytes, transposed):
    """The bytes of a [64, k] operand as swizzled runs of `row_bytes`, and the distance between runs."""
    rows = np.ascontiguousarray(matrix.T if transposed else matrix).view(np.uint8)
    runs = rows.reshape(len(rows), -1, row_bytes).transpose(1, 0, 2).ravel()
    return runs[wgmma.swizzle(np.arange(len(runs)), row_bytes)], len(rows) * row_bytes


@pytest.mark.parametrize("row_bytes", [32, 64, 128])
@pytest.mark.parametrize(("dtype", "transposed"), [(F16, True), *((each, False) for each in wgmma.TYPES)])
def test_wgmma_layouts(dtype, transposed, row_bytes):
    a, b = integers(dtype, 2, 64, 128 // dtype.bytes)
    (left, run_bytes), (right, _) = (tile_of(each, row_bytes, transposed) for each in (a, b))

    def body(block):
        for offset in loop(block.thread * 16, 2 * len(left), 128 * 16):
            (block.shared + offset).store((block.buffer("tiles", I8) + offset).load(16))
        block.sync()
        tiles = [(block.shared + start).cast(dtype) for start in (0, len(left))]
        sides = [wgmma.Matrix.at(tile, row_bytes, transposed=transposed, next_run_bytes=run_bytes) for tile in tiles]
        sums = wgmma.zeros(sum_type(dtype), 64)
        with wgmma.batch():
            for step in range(4):
                along_k = step * 32 // row_bytes * run_bytes + step * 32 % row_bytes
                sums = wgmma.multiply(
                    sums, *(each.moved(step * 16 * row_bytes if transposed else along_k) for each in sides)
                )
        wgmma.wait(0)
        store_sums(block, sums, block.buffer("out", sum_type(dtype)), 64)

    out = np.zeros((64, 64), sum_type(dtype).name)
    emulate(body, {"tiles": np.concatenate([left, right])}, {"out": out}, threads=128)
    np.testing.assert_array_equal(out, product(a, b))


def describe_tensors(block, *tensors):
    """Warp 0 writes the descriptors of row-major f16 matrices, given as (name, rows, columns, rows of a box)."""
    descriptors = [block.buffer("maps", I8) + 128 * index for index in range(len(tensors))]
    with when(block.warp.eq(0)):
        for descriptor, (name, rows, columns, box) in zip(descriptors, tensors):
            tensor = tma.TensorMap(
                base=block.buffer(name, F16), sizes=[columns, rows], strides=[columns], box=[64, box]
            )
            tma.write_descriptor(tensor, descriptor, block.shared, block.lane)
    return descriptors


def pipelined_gemm(*, fault="", depth=296, blocks=1, lockstep=True):
    """A producer warp feeds two warpgroups through two stages. Returns whether the product is right."""
    steps, stage_bytes = math.ceil(depth / 64), 192 * 128

    def body(block):
        full, empty = (block.shared + BARRIERS).cast(I64), (block.shared + BARRIERS).cast(I64) + 2
        maps = describe_tensors(block, ("a", 120, depth, 128), ("b", 64, depth, 64))
        with when(block.thread < 2):
            nvvm.init_barrier(full + block.thread, 1)
            nvvm.init_barrier(empty + block.thread, 257 if fault == "count" else 256)
        block.sync()
        with when(block.warp.eq(0)), when(nvvm.elect()):
            for step in loop(0, steps):
                stage = block.shared + step % 2 * stage_bytes
                nvvm.wait(empty + step % 2, step // 2 & 1 ^ 1)
                nvvm.arrive_expecting(full + step % 2, stage_bytes)
                tma.load_box(stage, maps[0], tma.Corner([step * 64, 0]), full + step % 2)
                tma.load_box(stage + 128 * 128, maps[1], tma.Corner([step * 64, 0]), full + step % 2)
        with when(block.warp >= 4):
            group = block.warp // 4 - 1

            @fold(0, steps, wgmma.zeros(F32, 64))
            def sums(step, sums):
                stage = wgmma.Matrix.at((block.shared + step % 2 * stage_bytes).cast(F16), 128)
                nvvm.wait(full + step % 2, step // 2 & 1 ^ (fault == "parity"))
                with wgmma.batch():
                    for k in range(0, 128, 32):
                        sums = wgmma.multiply(sums, stage.moved(group * 64 * 128 + k), stage.moved(128 * 128 + k))
                wgmma.wait(1 if fault in ("early release", "early read") else 0)
                nvvm.arrive(empty + step % 2)
                return sums

            if fault != "early read":
                wgmma.wait(0)
            store_sums(block, sums, block.buffer("out", F32) + group * 64 * 64, 64)

    a, b, out = integers(F16, 120, depth), integers(F16, 64, depth), np.ones((128, 64), np.float32)
    writes = {"out": out, "maps": np.zeros(256, np.uint8)}
    emulate(body, {"a": a, "b": b}, writes, threads=384, blocks=blocks, lockstep=lockstep)
    return np.array_equal(out, np.pad(product(a, b), ((0, 8), (0, 0))))


@pytest.mark.parametrize("lockstep", [True, False])
def test_warp_specialised_gemm(lockstep):
    assert pipelined_gemm(lockstep=lockstep)


def test_pipeline_faults():
    assert not pipelined_gemm(fault="early release")
    assert not pipelined_gemm(fault="parity", depth=64)
    with pytest.raises(EmulationError, match="before the wait"):
        pipelined_gemm(fault="early read")
    with pytest.raises(EmulationError, match=r"deadlock: block 0 warp 0 waits .* lacks 1 of 257 arrivals"):
        pipelined_gemm(fault="count")


def test_multicast_in_a_cluster():
    def body(block):
        full = block.shared + BARRIERS
        (source,) = describe_tensors(block, ("x", 6, 64, 8))
        with when(nvvm.elect()):
            nvvm.init_barrier(full, 1)
            nvvm.arrive_expecting(full, 1024)
        nvvm.sync_cluster()
        with when(nvvm.elect() & block.index.eq(1)):
            tma.load_box(block.shared, source, tma.Corner([0, -1]), full, blocks=2)
        nvvm.wait(full, 0)
        for offset in loop(block.thread * 16, 1024, 32 * 16):
            vector = (block.shared + wgmma.swizzle(offset, 128)).load(16)
            (block.buffer("out", I8) + block.index * 1024 + offset).store(vector)
        nvvm.sync_cluster()

    x, out = integers(F16, 6, 64), np.full((16, 64), np.nan, np.float16)
    emulate(body, {"x": x}, {"out": out, "maps": np.zeros(128, np.uint8)}, threads=32, blocks=2, cluster=2)
    np.testing.assert_array_equal(out, np.tile(np.pad(x, ((1, 1), (0, 0))), (2, 1)))


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("transposed", [False, True])
def test_matrix_moves(count, transposed):
    def body(block):
        row, second = block.shared + block.thread * 16, block.shared + 4096 + block.thread * 16
        row.store((block.buffer("x", I8) + block.thread * 16).load(16))
        registers = nvvm.load_matrices(row, count, transposed=transposed)
        for index, register in enumerate(registers):
            (block.buffer("registers", I32) + (block.warp * count + index) * 32 + block.lane).store(register)
        nvvm.store_matrices(second, registers, transposed=transposed)
        (block.buffer("out", I8) + block.thread * 16).store(second.load(16))

    x = np.arange(512, dtype=np.int16).reshape(2, 4, 8, 8)
    registers, out = np.zeros_like(x[:, :count]), np.zeros_like(x)
    emulate(body, {"x": x}, {"registers": registers, "out": out}, threads=64)
    np.testing.assert_array_equal(registers.swapaxes(2, 3) if transposed else registers, x[:, :count])
    np.testing.assert_array_equal(out[:, :count], x[:, :count])


@pytest.mark.parametrize(("dtype", "name"), [(F16, "f16"), (BF16, "bf16"), (F32, "tf32"), (I8, "s8"), (F64, "f64")])
def test_mma_sync(dtype, name):
    run, total = max(1, 4 // dtype.bytes), sum_type(dtype)
    rows, depth = (8, 4) if dtype == F64 else (16, 8 * run)

    def body(block):
        def fragment(buffer, row, k):
            value = (block.buffer(buffer, dtype) + (row + block.lane // 4) * depth + k + block.lane % 4 * run).load(run)
            return (value if dtype in (F16, F64) else value.bitcast(I32)).ir

        first, ks, row_steps = block.warp * rows, range(0, depth, 4 * run), range(0, rows, 8)
        kind = ir.Attribute.parse(f"#nvvm.mma_type<{name}>")
        sums = nvvm_ops.MmaOp(
            nvvm.struct_of([ir_type(total)] * (rows // 4)),
            ir.Attribute.parse(f"#nvvm.shape<m = {rows}, n = 8, k = {depth}>"),
            nvvm_ops.MMALayout.row,
            nvvm_ops.MMALayout.col,
            [fragment("a", first + row, k) for k in ks for row in row_steps],
            [fragment("b", 0, k) for k in ks],
            [constant(1, total).ir] * (rows // 4),
            multiplicandAPtxType=kind,
            multiplicandBPtxType=kind,
            intOverflowBehavior=nvvm_ops.MMAIntOverflow.wrapped if dtype == I8 else None,
        ).result
        for index, register in enumerate(nvvm.fields_of(sums)):
            at = (first + index // 2 * 8) * 8 + block.lane * 2 + index % 2
            (block.buffer("out", total) + at).store(Value(register, total))

    a, b, out = integers(dtype, 2 * rows, depth), integers(dtype, 8, depth), np.zeros((2 * rows, 8), total.name)
    emulate(body, {"a": a, "b": b}, {"out": out}, target="sm_80", threads=64)
    np.testing.assert_array_equal(out, product(a, b) + 1)


@pytest.mark.parametrize(
    ("target", "dtype", "size", "depth", "row_of"),
    [
        ("gfx942", F16, 32, 8, lambda group, index: index // 4 * 8 + group * 4 + index % 4),
        ("gfx942", F32, 32, 2, lambda group, index: index // 4 * 8 + group * 4 + index % 4),
        ("gfx942", BF16, 16, 16, lambda group, index: group * 4 + index),
        ("gfx942", I8, 16, 32, lambda group, index: group * 4 + index),
        ("gfx942", E4M3_FNUZ, 16, 32, lambda group, index: group * 4 + index),
        ("gfx942", F64, 16, 4, lambda group, index: index * 4 + group),
        ("gfx1100", F16, 16, 16, lambda group, index: index * 2 + group),
        ("gfx1100", I8, 16, 16, lambda group, index: index * 2 + group),
        ("gfx1201", BF16, 16, 16, lambda group, index: group * 8 + index),
    ],
)
def test_amd_matrix_instructions(target, dtype, size, depth, row_of):
    lanes, total = TARGETS[target].lanes, sum_type(dtype)
    run = depth if target == "gfx1100" else depth * size // lanes

    def body(block):
        def fragment(buffer, first):
            value = (block.buffer(buffer, dtype) + (first + column) * depth + group * run % depth).load(run).ir
            return (
                value
                if dtype.storage == dtype.mlir
                else arith.bitcast(ir.Type.parse(f"vector<{run}x{dtype.mlir}>"), value)
            )

        group, column, ones = block.lane // size, block.lane % size, constant(1, total, size * size // lanes)
        instruction = amdgpu.MFMAOp if lanes == 64 else amdgpu.WMMAOp
        sums = instruction(size, size, depth, fragment("a", block.warp * size), fragment("b", 0), ones.ir).result
        for index, register in enumerate(Value(sums, total, ones.lanes).elements()):
            (block.buffer("out", total) + (block.warp * size + row_of(group, index)) * size + column).store(register)

    a, b, out = integers(dtype, 2 * size, depth), integers(dtype, size, depth), np.zeros((2 * size, size), total.name)
    emulate(body, {"a": a, "b": b}, {"out": out}, target=target, threads=2 * lanes)
    np.testing.assert_array_equal(out, product(a, b) + 1)
