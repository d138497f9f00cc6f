"""The order in memory in which a target's kernels read constant weights fastest."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ckiree.dialects.values import ceil_div
from ckiree.lowering.spec.expressions import Expr, Poly
from ckiree.lowering.spec.specs import Convolution, Gemm, typical
from ckiree.lowering.spec.strides import row_major
from ckiree.lowering.targets import Target

_FEW_ROWS = 32  # Up to this, the CPU takes dot products along K.


@dataclass(frozen=True)
class Packing:
    sizes: dict[str, int]  # Outermost first.
    strip: tuple[str, int] | None = None  # This name is cut into runs of so many, which then lie innermost.

    @property
    def offset(self) -> Poly:
        if not self.strip:
            return row_major(self.sizes)
        name, lanes = self.strip
        sizes = self.sizes | {name: ceil_div(self.sizes[name], lanes), "lane": lanes}
        return row_major(sizes).rewrite({name: Poly.of(name) // lanes, "lane": Poly.of(name) % lanes})

    def arranged(self, values: np.ndarray) -> np.ndarray:
        """From values with an axis for each of the sizes."""
        if not self.strip:
            return values
        axis, lanes = list(self.sizes).index(self.strip[0]), self.strip[1]
        if short := -values.shape[axis] % lanes:
            values = np.pad(values, [(0, short * (each == axis)) for each in range(values.ndim)])
        return np.moveaxis(values.reshape(*values.shape[:axis], -1, lanes, *values.shape[axis + 1 :]), axis + 1, -1)


def packing_of(spec: Gemm | Convolution, weights: Expr, target: Target) -> Packing | None:
    """For a GEMM's b or a convolution's w, if its sizes are static."""
    sizes: dict[str, Any]
    if isinstance(spec, Gemm):
        if spec.b.guard or spec.column.name != "n":
            return None
        sizes = {"g": spec.groups.static, "n": spec.n.static, "k": spec.k.static}
        order, along = ("gkn", "n") if target.is_cpu and spec.typical[1] > _FEW_ROWS else ("gnk", "")
    else:
        sizes, (order, along) = spec.sizes("w"), _convolution_order(spec, target)
    if any(not isinstance(sizes[name], int) for name in sizes if name in weights.names):
        return None
    # The CPU's kernels read whole words in place, if each vector of columns has a run of memory to itself.
    is_cut = along in weights.names and weights.dtype == spec.sum_type
    order = f"g{along}{order[1:]}" if is_cut else order
    used = sorted((name for name in sizes if name in weights.names), key=lambda name: order.index(name[0]))
    strip = (along, target.vector_bytes // weights.dtype.bytes) if is_cut else None
    return Packing({name: sizes[name] for name in used}, strip)


def _convolution_order(conv: Convolution, target: Target) -> tuple[str, str]:
    """The CPU's vectors run along the result's channels, and where a group has few, on into the next groups.

    Also gives the name of those channels, if they fill vectors.
    """
    if not target.is_cpu:
        return "gkfc", ""
    result, summed = "kc" if conv.direction == "y" else "ck"
    if conv.taps == 1 and typical(Poly.of(conv.elements("y"))) <= _FEW_ROWS * conv.groups * conv.k:
        return f"g{result}f{summed}", ""
    is_narrow = getattr(conv, result) * conv.sum_type.bytes < target.vector_bytes
    return (f"f{summed}g{result}", "") if is_narrow else (f"gf{summed}{result}", result)
