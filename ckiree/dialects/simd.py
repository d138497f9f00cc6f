"""What a CPU does with whole vectors: shuffles, masked accesses and dot products."""

from collections.abc import Sequence

from iree.compiler import ir
from iree.compiler.dialects import arith, llvm, vector

from ckiree.dialects.dtypes import BF16, BOOL, I16, I32
from ckiree.dialects.memory import DYNAMIC_INDEX, Pointer
from ckiree.dialects.values import Value, constant, ir_type

LINE_BYTES = 64  # Of a cache.
_LANE_BITS = 128  # Shuffles that stay within so many bits are the cheap ones.
PERMUTATIONS = {32: "llvm.x86.avx2.permd", 64: "llvm.x86.avx512.permvar.si.512"}  # By the bytes of a vector.
_PAIRWISE_PRODUCTS = {4: "llvm.x86.sse2.pmadd.wd", 8: "llvm.x86.avx2.pmadd.wd", 16: "llvm.x86.avx512.pmaddw.d.512"}


def lane_numbers(lanes: int) -> Value:
    numbers = [ir.IntegerAttr.get(ir_type(I32), lane) for lane in range(lanes)]
    type_ = ir_type(I32, lanes)
    return Value(arith.ConstantOp(type_, ir.DenseElementsAttr.get(numbers, type_)).result, I32, lanes)


def shuffle(first: Value, second: Value, picks: Sequence[int]) -> Value:
    """The chosen lanes of two vectors, numbered through both."""
    return Value(vector.shuffle(first.ir, second.ir, list(picks)), first.dtype, len(picks))


def permuted(words: Value, picks: Value) -> Value:
    """The lanes of one whole vector, as they are chosen at run time."""
    name = PERMUTATIONS[words.lanes * I32.bytes]
    return Value(llvm.call_intrinsic(words.ir.type, name, [words.ir, picks.ir], [], []), I32, words.lanes)


def joined(parts: Sequence[Value]) -> Value:
    """One long vector. LLVM cuts it up again, so each operation on it becomes a run of independent instructions."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return shuffle(first, second, range(first.lanes + second.lanes))


def parts_of(whole: Value, lanes: int) -> list[Value]:
    return [shuffle(whole, whole, range(first, first + lanes)) for first in range(0, whole.lanes, lanes)]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of 32- or 64-bit elements. Each round exchanges one bit of the row and lane numbers."""
    rows, lanes, distance = list(rows), len(rows), 1
    short = _LANE_BITS // rows[0].dtype.bits
    while distance < lanes:
        if distance == 1 and short == 4:  # Interleaving takes one instruction, and leaves two rows' numbers exchanged.
            low, apart = [lane // 4 * 4 + lane % 4 // 2 + lane % 2 * lanes for lane in range(lanes)], 2
        elif distance < short:
            low, apart = [lane + (lanes - distance) * bool(lane & distance) for lane in range(lanes)], distance
        else:
            low, apart = [lane // short * 2 * short + lane % short for lane in range(lanes)], short
        for row in (row for row in range(lanes) if not row & distance):
            pair = rows[row], rows[row + distance]
            rows[row], rows[row + distance] = shuffle(*pair, low), shuffle(*pair, [lane + apart for lane in low])
        distance *= 2
    return [rows[row // 4 * 4 + (0, 2, 1, 3)[row % 4]] for row in range(lanes)] if short == 4 else rows


def sums_of(vectors: Sequence[Value]) -> Value:
    """A vector whose lane i is the sum of all lanes of `vectors[i]`, added as a tree. Further lanes hold anything."""
    lanes = vectors[0].lanes
    evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [shuffle(*pair, evens) + shuffle(*pair, odds) for pair in pairs]
    return vectors[0]


def all_lanes(mask: Value) -> Value:
    return Value(vector.reduction(ir_type(BOOL), vector.CombiningKind.AND, mask.ir), BOOL)


def any_lane(mask: Value) -> Value:
    return Value(vector.reduction(ir_type(BOOL), vector.CombiningKind.OR, mask.ir), BOOL)


def mask_bits(mask: Value) -> Value:
    """An i32 with a bit for each lane."""
    bits = llvm.bitcast(ir.IntegerType.get_signless(mask.lanes), mask.ir)
    return Value(bits if mask.lanes == I32.bits else arith.extui(ir_type(I32), bits), I32)


def masked_load(start: Pointer, mask: Value) -> Value:
    """Zeros, and no access, in the lanes that are off."""
    zeros = constant(0, start.dtype, mask.lanes)
    loaded = llvm.intr_masked_load(zeros.ir.type, start.ir, mask.ir, pass_thru=zeros.ir, alignment=start.dtype.bytes)
    return Value(loaded, start.dtype, mask.lanes)


def masked_store(start: Pointer, value: Value, mask: Value) -> None:
    llvm.intr_masked_store(value.ir, start.ir, mask.ir, alignment=start.dtype.bytes)


def _addresses(start: Pointer, offsets: Value) -> ir.Value:
    type_ = ir.VectorType.get([offsets.lanes], start.ir.type)
    return llvm.getelementptr(type_, start.ir, [offsets.ir], [DYNAMIC_INDEX], ir_type(start.dtype), 0)


def gather(start: Pointer, offsets: Value, mask: Value) -> Value:
    zeros, addresses = constant(0, start.dtype, mask.lanes), _addresses(start, offsets)
    loaded = llvm.intr_masked_gather(zeros.ir.type, addresses, mask.ir, [zeros.ir], alignment=start.dtype.bytes)
    return Value(loaded, start.dtype, mask.lanes)


def scatter(start: Pointer, offsets: Value, value: Value, mask: Value) -> None:
    llvm.intr_masked_scatter(value.ir, _addresses(start, offsets), mask.ir, alignment=start.dtype.bytes)


def prefetch(place: Pointer, *, level: int = 1) -> None:
    """Starts to bring a line to the cache of that level. Any address is safe."""
    llvm.intr_prefetch(place.ir, rw=0, hint=4 - level, cache=1)


def round_to_bf16(value: Value) -> Value:
    """Sixteen f32 in one instruction of AVX-512, which flushes subnormal numbers to zero."""
    rounded = llvm.inline_asm(ir_type(BF16, value.lanes), [value.ir], "vcvtneps2bf16 $1, $0", "=v,v")
    return Value(rounded, BF16, value.lanes)


def settle(values: Sequence[Value]) -> None:
    """Makes LLVM compute the values by here. It would move each into the branch that uses it, and spill its inputs."""
    for value in values:
        llvm.intr_fake_use([value.ir])


def dot_bf16(left: Value, right: Value, total: Value) -> Value:
    """Adds to each f32 of `total` the products of the two bf16 in the words of `left` and `right`, on AVX-512."""
    # IREE would turn the intrinsic's bf16 operands into integers.
    added = llvm.inline_asm(total.ir.type, [total.ir, left.ir, right.ir], "vdpbf16ps $3, $2, $0", "=v,0,v,v")
    return Value(added, total.dtype, total.lanes)


def dot_i16(left: Value, right: Value, total: Value) -> Value:
    """The same for pairs of int16, on x86. Where a processor has one instruction for both steps, LLVM picks that."""
    pairs = [each.bitcast(I16).ir for each in (left, right)]
    products = llvm.call_intrinsic(total.ir.type, _PAIRWISE_PRODUCTS[total.lanes], pairs, [], [])
    return total + Value(products, total.dtype, total.lanes)
