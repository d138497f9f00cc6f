"""NVIDIA's asynchronous copies, barriers, clusters and shared-memory matrix moves."""

import math
from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import llvm, nvvm

from ckiree.dialects.control import repeat
from ckiree.dialects.dtypes import BOOL, F16, I16, I32
from ckiree.dialects.memory import Pointer
from ckiree.dialects.values import Bool, Int, Value, constant, ir_type, pack, select, value_of

CLUSTER_SHARED = 7
_SUSPEND_NANOSECONDS, _POLL_NANOSECONDS = 10_000_000, 20
MASKED_XOR = "lop3.b32 $0, $1, $2, $3, 0x6a;"


def i32(number: Int) -> ir.Value:
    return value_of(number, I32).ir


def in_space(pointer: Pointer, space: int) -> ir.Value:
    return llvm.addrspacecast(ir.Type.parse(f"!llvm.ptr<{space}>"), pointer.ir)


def struct_of(types: Sequence[ir.Type]) -> ir.Type:
    return llvm.StructType.get_literal(list(types))


def fields_of(struct: ir.Value) -> list[ir.Value]:
    return [llvm.extractvalue(type_, struct, [index]) for index, type_ in enumerate(struct.type.body)]


def opaque(value: Value) -> Value:
    """The same 32-bit integer, hidden from LLVM: what follows from it is neither shared nor moved out of loops."""
    return Value(llvm.inline_asm(value.ir.type, [value.ir], "", "=r,0", has_side_effects=True), value.dtype)


def sync_warp() -> None:
    nvvm.bar_warp_sync(i32(-1))


def sync_threads(barrier: Int, threads: int) -> None:
    """Waits for `threads` threads of the block at a numbered barrier. The whole block's is number 0."""
    nvvm.barrier(barrier_id=i32(barrier), number_of_threads=i32(threads))


def elect() -> Value:
    """True in one thread of a converged warp."""
    return Value(nvvm.elect_sync(), BOOL)


def set_registers(count: int, *, more: bool) -> None:
    nvvm.setmaxregister(count, nvvm.SetMaxRegisterAction.increase if more else nvvm.SetMaxRegisterAction.decrease)


def copy_async(to: Pointer, source: Pointer, size_bytes: int, *, valid: Bool = True) -> None:
    """Starts a copy from global to shared memory. Unless `valid`, it reads nothing and writes zeros."""
    cache = nvvm.LoadCacheModifierKind.CG if size_bytes == 16 else nvvm.LoadCacheModifierKind.CA
    read = None if valid is True else i32(select(valid, size_bytes, 0))
    nvvm.cp_async_shared_global(to.ir, source.ir, size_bytes, cache, cp_size=read)


def commit_copies() -> None:
    nvvm.cp_async_commit_group()


def wait_for_copies(pending_groups: int) -> None:
    nvvm.cp_async_wait_group(pending_groups)


def prefetch(source: Pointer) -> None:
    """Starts bringing a sector of global memory into L2. LLVM knows this instruction only from sm_90 on."""
    nvvm.inline_ptx([], [source.address.ir], [], "prefetch.global.L2 [{$r0}];")


def prefetch_run(source: Pointer, size_bytes: int) -> None:
    """The same for whole aligned vectors, on Hopper."""
    nvvm.inline_ptx([], [source.address.ir], [], f"cp.async.bulk.prefetch.L2.global [{{$r0}}], {size_bytes};")


def finish_copies() -> None:
    """A thread must not exit while its copies, or the arrivals behind them, are in flight."""
    commit_copies()
    wait_for_copies(0)


def fence_async_proxy() -> None:
    """Makes ordinary writes to shared memory visible to wgmma and TMA."""
    nvvm.fence_proxy(nvvm.ProxyKind.async_shared, space=nvvm.SharedSpace.shared_cta)


def init_barrier(barrier: Pointer, arrivals: int) -> None:
    nvvm.mbarrier_init(barrier.ir, i32(arrivals))


def publish_barriers() -> None:
    nvvm.fence_mbarrier_init()


def arrive(barrier: Pointer) -> None:
    nvvm.mbarrier_arrive(barrier.ir)


def arrive_expecting(barrier: Pointer, size_bytes: Int) -> None:
    nvvm.mbarrier_arrive_expect_tx(barrier.ir, i32(size_bytes))


def arrive_after_copies(barrier: Pointer) -> None:
    """Arrives once this thread's `copy_async` calls so far have landed."""
    nvvm.cp_async_mbarrier_arrive(barrier.ir, noinc=True)


def wait(barrier: Pointer, parity: Int) -> None:
    nvvm.mbarrier_try_wait_parity(barrier.ir, i32(parity), i32(_SUSPEND_NANOSECONDS))


def poll(barrier: Pointer, parity: Int) -> None:
    """`wait` for sm_80, which cannot suspend a thread at a barrier."""

    def is_closed() -> Value:
        return ~Value(nvvm.mbarrier_test_wait(barrier.ir, i32(parity)), BOOL)

    @repeat(lambda closed: closed, is_closed())
    def _(_: Value) -> Value:
        nvvm.nanosleep(i32(_POLL_NANOSECONDS))
        return is_closed()


def sync_cluster() -> None:
    nvvm.cluster_arrive()
    nvvm.cluster_wait()


def arrive_in_cluster() -> None:
    """Tells `wait_for_cluster` that this thread is running. It orders no memory."""
    nvvm.cluster_arrive_relaxed()


def wait_for_cluster() -> None:
    nvvm.cluster_wait()


def meet_cluster() -> None:
    """Like `sync_cluster`, but far quicker, since it does not wait for this thread's writes."""
    arrive_in_cluster()
    wait_for_cluster()


def in_block(pointer: Pointer, rank: Int) -> Pointer:
    """The same place in the shared memory of another block of the cluster."""
    mapped = nvvm.mapa(ir.Type.parse(f"!llvm.ptr<{CLUSTER_SHARED}>"), pointer.ir, i32(rank))
    return Pointer(mapped, pointer.dtype, CLUSTER_SHARED)


def _matrix_form(transposed: bool) -> tuple[nvvm.MMALayout, ir.Attribute, nvvm.LdStMatrixEltType]:
    layout = nvvm.MMALayout.col if transposed else nvvm.MMALayout.row
    return layout, ir.Attribute.parse("#nvvm.ld_st_matrix_shape<m = 8, n = 8>"), nvvm.LdStMatrixEltType.B16


def load_matrices(row: Pointer, count: int, *, transposed: bool = False) -> list[Value]:
    """One register from each of `count` 8 x 16-byte matrices. Lane i points at row i % 8 of matrix i // 8."""
    type_ = ir_type(I32) if count == 1 else struct_of([ir_type(I32)] * count)
    loaded = nvvm.ldmatrix(row.ir, count, *_matrix_form(transposed), results=[type_])
    return [Value(register, I32) for register in ([loaded] if count == 1 else fields_of(loaded))]


def store_matrices(row: Pointer, registers: Sequence[Value], *, transposed: bool = False) -> None:
    nvvm.stmatrix(row.ir, [register.ir for register in registers], *_matrix_form(transposed))


def permuted_bytes(low: Value, high: Value, selector: int) -> Value:
    """Each hexadecimal digit of the selector picks one of the two words' bytes."""
    mode = ir.Attribute.parse("#nvvm.permute_mode<default>")
    return Value(nvvm.prmt(low.ir, i32(selector), mode, hi=high.ir), I32)


def masked_xor(word: Value, mask: int, flipped: int) -> Value:
    """(word & mask) ^ flipped in one instruction. By itself, ptxas takes one for each constant."""
    return Value(llvm.inline_asm(word.ir.type, [word.ir, i32(mask), i32(flipped)], MASKED_XOR, "=r,r,r,r"), I32)


def paired(op: str, left: Value, right: Value) -> Value:
    """ "mulf" or "subf" on 16-bit floats, two to an instruction. Before Hopper, bf16 has only the multiply-add."""
    dtype, lanes = left.dtype, max(left.lanes, right.lanes)
    terms = (left, right, constant(-0.0, dtype)) if op == "mulf" else (right, constant(-1, dtype), left)
    pair = ir.Type.parse(f"vector<2x{dtype.mlir}>")
    results = []
    for operands in zip(*(each.broadcast(lanes).bitcast(I32).elements() for each in terms)):
        fused = ir.Operation.create("llvm.intr.fma", [pair], [llvm.bitcast(pair, each.ir) for each in operands])
        results.append(Value(llvm.bitcast(ir_type(I32), fused.result), I32))
    return pack(results).bitcast(dtype)


def widened_e4m3(value: Value) -> Value:
    """As f16, a pair to an instruction, from sm_89 on."""
    sizes, pairs = ir.DenseI32ArrayAttr.get([]), value.bitcast(I16).elements()
    calls = (
        llvm.call_intrinsic(ir_type(F16, 2), "llvm.nvvm.e4m3x2.to.f16x2.rn", [each.ir], [], sizes) for each in pairs
    )
    return pack([Value(call, F16, 2) for call in calls])


def logistic_of_negated(exponent: Value) -> Value:
    """1 / (1 + exp(exponent)) in f32, to a few units in the last place, by the two hardware approximations."""

    def approximate(intrinsic: str, value: Value) -> Value:
        sizes = ir.DenseI32ArrayAttr.get([])
        calls = (llvm.call_intrinsic(each.ir.type, intrinsic, [each.ir], [], sizes) for each in value.elements())
        return pack([Value(call, value.dtype) for call in calls])

    power = approximate("llvm.nvvm.ex2.approx.ftz.f32", exponent * math.log2(math.e))
    return approximate("llvm.nvvm.rcp.approx.ftz.f", power + 1.0)
