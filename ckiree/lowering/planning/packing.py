"""The order in memory in which a target's kernels read constant weights fastest."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckiree.lowering.spec.expressions import Expr, Poly
from ckiree.lowering.spec.specs import Convolution, Gemm, typical
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import Target

_FEW_ROWS = 32  # Up to this, the CPU takes dot products along K.


@dataclass(frozen=True)
class Packing:
    sizes: dict[str, int]  # Outermost first.
    offset: Poly

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """From values with an axis for each of the sizes."""
        return values


def packing_of(spec: Gemm | Convolution, weights: Expr, target: Target) -> Packing | None:
    """For a GEMM's b or a convolution's w, if its sizes are static."""
    sizes: dict[str, Any]
    if isinstance(spec, Gemm):
        if spec.b.guard or spec.column.name != "n":
            return None
        sizes = {"g": spec.groups.static, "n": spec.n.static, "k": spec.k.static}
        order = "gkn" if target.is_cpu and spec.typical[1] > _FEW_ROWS else "gnk"
    else:
        sizes, order = spec.sizes("w"), _convolution_order(spec, target)
    used = sorted((name for name in sizes if name in weights.names), key=lambda name: order.index(name[0]))
    if any(sizes[name] is None for name in used):
        return None
    sizes = {name: sizes[name] for name in used}
    return Packing(sizes, row_major(sizes))


def _convolution_order(conv: Convolution, target: Target) -> str:
    """The CPU's vectors run along the result's channels, and where a group has few, on into the next groups."""
    if not target.is_cpu:
        return "gkfc"
    result, summed = "kc" if conv.direction == "y" else "ck"
    if conv.taps == 1 and typical(Poly.of(conv.elements("y"))) <= _FEW_ROWS * conv.groups * conv.k:
        return f"g{result}f{summed}"
    is_narrow = getattr(conv, result) * conv.sum_type.bytes < target.vector_bytes
    return f"f{summed}g{result}" if is_narrow else f"gf{summed}{result}"
