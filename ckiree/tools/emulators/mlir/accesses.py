"""Rules for the loads, stores and asynchronous copies of single threads, and for ldmatrix and stmatrix."""

from collections.abc import Callable, Sequence

import numpy as np

from ckiree.tools.emulators.errors import EmulationError
from ckiree.tools.emulators.mlir.lanes import Mask, Value, active, by_thread, narrow, pack, spread
from ckiree.tools.emulators.mlir.memory import chunk, poison
from ckiree.tools.emulators.mlir.operation import Op, Rules, Type, parse_type
from ckiree.tools.emulators.mlir.threads import Strand
from ckiree.tools.emulators.mlir.warps import places

_ROW_BYTES = 16
_CDNA_LANES = 64
_ATOMICS = {0: lambda old, new: new, 1: np.add, 2: np.subtract, 11: np.add}  # llvm.atomicrmw's xchg, add, sub, fadd.


def _gather(strand: Strand, mask: Mask, pointer: Value, size: int, alignment: int) -> np.ndarray:
    """A chunk for each thread, which is zeros in the inactive ones."""
    if mask is True:
        return strand.memory.read(spread(pointer, strand.threads), size, alignment)
    data = np.zeros(strand.threads, chunk(size))
    if mask is not False:
        data[mask] = strand.memory.read(spread(pointer, strand.threads)[mask], size, alignment)
    return data


def _scatter(strand: Strand, mask: Mask, pointer: Value, data: np.ndarray, alignment: int) -> None:
    """`data` has a chunk for each thread, or one for all."""
    addresses = active(spread(pointer, strand.threads), mask)
    strand.memory.write(addresses, active(data, mask) if len(data) > 1 else data, alignment)


def _load(strand: Strand, mask: Mask, pointer: Value, type_: Type, size: int, alignment: int) -> Value:
    if pointer.ndim:
        data = _gather(strand, mask, pointer, size, alignment).view(type_.element)
    else:
        data = strand.memory.read(np.array([pointer]), size, alignment).view(type_.element)
    if type_.length:
        return data.reshape(-1, type_.length).T
    return data if pointer.ndim else data[0]


def _store(strand: Strand, mask: Mask, value: Value, pointer: Value, type_: Type, alignment: int) -> None:
    _scatter(strand, mask, pointer, by_thread(value, type_.length).view(chunk(type_.bytes))[:, 0], alignment)


def _update(strand: Strand, mask: Mask, pointer: Value, value: Value, combine: Callable) -> Value:
    pointer, value = spread(pointer, strand.threads), spread(value, strand.threads)
    old, size = np.zeros_like(value), value.itemsize
    for thread in active(np.arange(strand.threads), mask)[:, None]:
        old[thread] = strand.memory.read(pointer[thread], size, size).view(value.dtype)
        strand.memory.write(pointer[thread], combine(old[thread], value[thread]).view(chunk(size)), size)
    return old


def _atomic(op: Op) -> str:
    op.require(op.get("bin_op") in _ATOMICS and not op.result.length, "this kind of atomic update")
    return op.act(_update, *op.arguments, _ATOMICS[op.get("bin_op")])


def _element_pointer(op: Op) -> str:
    indices, size = op.numbers("rawConstantIndices"), np.int64(parse_type(str(op.get("elem_type"))).bytes)
    op.require(len(indices) == 1, "a nested index")
    index = op.call(op.type(1).signed, op.arguments[1]) if op.arguments[1:] else indices[0]
    return f"{op.arguments[0]} + {index} * {op.source(size)}"


def _copy_by_wave(strand: Strand, mask: Mask, size: int, source: Value, first: Value) -> None:
    """AMD's direct load. Each lane's bytes land after those of the lane before."""
    _copy(strand, mask, size, first + np.arange(strand.threads) % _CDNA_LANES * size, source)
    strand.copies.commit(mask)


def _copy(strand: Strand, mask: Mask, size: int, to: Value, source: Value, read_bytes: Value = None) -> None:
    if read_bytes is None:
        data = _gather(strand, mask, source, size, size)
    else:
        data = _gather(strand, narrow(mask, read_bytes == size), source, size, size)
        if (short := narrow(mask, read_bytes % size != 0)) is not False:
            threads = np.arange(strand.threads)
            for thread, address, count in strand.each(short, threads, source, read_bytes):
                if count > size:
                    raise EmulationError(f"a copy of {size} bytes cannot read {count}")
                data[thread] = strand.memory.read(np.array([address]), count, size).tobytes().ljust(size, b"\0")
    _scatter(strand, mask, to, poison(size), size)
    strand.copies.start(mask, lambda due: _scatter(strand, due, to, data, size))


def _row_holders(strand: Strand, mask: Mask, count: int) -> Mask:
    """Lane i of a warp points at row i % 8 of matrix i // 8."""
    strand.require_whole_warps(mask)
    return mask if count == 4 else narrow(mask, places(strand.threads, strand.lanes)[0] < 8 * count)


def _load_matrices(strand: Strand, mask: Mask, pointer: Value, count: int, transposed: bool) -> Value:
    rows = _gather(strand, _row_holders(strand, mask, count), pointer, _ROW_BYTES, _ROW_BYTES)
    matrices = rows.view(np.uint16).reshape(-1, 4, 8, 8)[:, :count].transpose(1, 0, *((3, 2) if transposed else (2, 3)))
    registers = np.ascontiguousarray(matrices).view(np.uint32).reshape(count, -1)
    return registers[0] if count == 1 else tuple(registers)


def _load_transposed(strand: Strand, mask: Mask, pointer: Value) -> Value:
    strand.require_whole_warps(mask)
    rows = _gather(strand, mask, pointer, 8, 8).view(np.uint16).reshape(-1, 4, 16)
    return rows.swapaxes(0, 1).reshape(4, strand.threads)


def _store_matrices(strand: Strand, mask: Mask, pointer: Value, registers: Sequence[Value], transposed: bool) -> None:
    words = np.empty((4, strand.threads), np.uint32)
    words[: len(registers)] = pack(registers)
    matrices = words.view(np.uint16).reshape(4, -1, 8, 8).transpose(1, 0, *((3, 2) if transposed else (2, 3)))
    rows = matrices.ravel().view(chunk(_ROW_BYTES))
    _scatter(strand, _row_holders(strand, mask, len(registers)), pointer, rows, _ROW_BYTES)


def _is_transposed(op: Op) -> bool:
    op.require(op.numbers("shape") == [8, 8] and op.keyword("eltType") == "b16", "this matrix shape")
    return op.keyword("layout") == "col"


def prefetch(op: Op) -> str:
    """Its address is checked as a load's is."""
    return op.act(_gather, *op.arguments, 1, 1)


def _alignment(op: Op, type_: Type) -> int:
    return op.get("alignment") or type_.bytes


RULES: Rules = {
    "llvm.getelementptr": _element_pointer,
    "llvm.load": lambda op: op.act(_load, *op.arguments, op.result, op.result.bytes, _alignment(op, op.result)),
    "llvm.store": lambda op: op.act(_store, *op.arguments, op.type(0), _alignment(op, op.type(0))),
    "llvm.atomicrmw": _atomic,
    "nvvm.cp.async.shared.global": lambda op: op.act(_copy, op.get("size"), *op.arguments),
    "nvvm.cp.async.commit.group": lambda op: op.act(lambda strand, mask: strand.copies.commit(mask)),
    "nvvm.cp.async.wait.group": lambda op: op.act(lambda strand, mask, n: strand.copies.wait(mask, n), op.get("n")),
    "rocdl.load.async.to.lds": lambda op: op.act(_copy_by_wave, op.get("size"), *op.arguments),
    "amdgpu.memory_counter_wait": lambda op: op.act(lambda strand, mask: strand.copies.wait(mask, 0)),
    "rocdl.ds.read.tr16.b64": lambda op: op.act(_load_transposed, *op.arguments),
    "nvvm.ldmatrix": lambda op: op.act(_load_matrices, *op.arguments, op.get("num"), _is_transposed(op)),
    "nvvm.stmatrix": lambda op: op.act(_store_matrices, op.arguments[0], op.arguments[1:], _is_transposed(op)),
}
