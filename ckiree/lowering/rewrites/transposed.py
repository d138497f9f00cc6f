"""A GEMM whose results are contiguous along its rows, as the product of its transposed operands."""

from dataclasses import replace

from ckiree.lowering.spec.expressions import Poly
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.spec.strides import contiguous_axis

_SWAP = {"m": Poly.of("n"), "n": Poly.of("m")}
_VECTOR = 8


def transposed(gemm: Gemm) -> Gemm | None:
    """None unless that lets a kernel store longer vectors, since its threads hold runs of columns."""
    along, lanes = contiguous_axis(gemm.epilogue.place.offset, {"n": gemm.n, "m": gemm.m}, _VECTOR)
    is_plain = (
        gemm.parts == 1 and not gemm.ragged and not gemm.epilogue.totals and not gemm.options.tile and gemm.m.is_size
    )
    if along == "n" or lanes == 1 or not is_plain:
        return None
    groups, m, n, k = gemm.typical
    return replace(
        gemm,
        m=gemm.n,
        n=gemm.m,
        a=replace(gemm.b_of_part.rewrite(_SWAP), table=None),
        b=gemm.a.rewrite(_SWAP),
        column=Poly.of("n"),
        epilogue=gemm.epilogue.rewrite(_SWAP),
        typical=(groups, n, m, k),
    )
