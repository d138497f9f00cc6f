"""Which factors of a CPU GEMM need no copy."""

from ckiree.lowering.schedules.cpu.lanes import is_contiguous
from ckiree.lowering.schedules.cpu.products import Multiplier
from ckiree.lowering.schedules.cpu.strips import in_strips
from ckiree.lowering.spec.specs import Gemm


def reads_in_place(gemm: Gemm, multiplier: Multiplier, depth: int) -> bool:
    """Whether a's rows are runs of whole words in memory, which need no copy."""
    load, guard, unit = gemm.a.plain, gemm.a.guard, multiplier.per_word
    if not load or guard and "k" in guard.names or load.dtype != multiplier.element:
        return False
    sizes = depth, gemm.k.multiple(), load.offset.multiple({"k": unit})
    return is_contiguous(load, "k") and all(size % unit == 0 for size in sizes)


def has_packed_b(gemm: Gemm, multiplier: Multiplier) -> bool:
    """Whether b already lies as register tiles read it."""
    is_plain = gemm.parts == 1 and not gemm.b.guard and gemm.n.static and "k" in gemm.b.names
    return bool(is_plain) and in_strips(gemm.b_of_part.value, multiplier, "n", {"k": 1})
