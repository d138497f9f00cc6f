"""A spec that is run on copies of its operands, or of its results."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ckiree.dialects.dtypes import DType
from ckiree.lowering.spec.epilogues import Store
from ckiree.lowering.spec.expressions import Load, Operand, Poly, converted
from ckiree.lowering.spec.specs import Convolution, Elementwise, Gemm
from ckiree.lowering.spec.strides import row_major

Main = TypeVar("Main", Gemm, Convolution)


@dataclass(frozen=True, kw_only=True)
class Detour(Generic[Main]):
    before: tuple[Elementwise, ...]
    main: Main
    after: tuple[Elementwise, ...] = ()
    scratch: dict[str, Poly] = field(default_factory=dict)  # Bytes, by buffer name.


def dense(name: str, dtype: DType, sizes: Mapping[str, int | Poly]) -> Load:
    elements = math.prod(map(Poly.of, sizes.values()), start=Poly.of(1)).static
    return Load(name, dtype, row_major(sizes), wide=elements is None or elements >= 2**30)


def copy_of(source: Operand, sizes: Mapping[str, int | Poly], place: Load) -> Elementwise:
    store = Store(place, converted(source.value, place.dtype))
    return Elementwise(sizes={name: Poly.of(size) for name, size in sizes.items()}, store=store, guard=source.guard)
