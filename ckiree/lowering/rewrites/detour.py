"""A spec that is run on copies of its operands, or of its results."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ckiree.dialects.dtypes import DType
from ckiree.lowering.spec.epilogues import Store
from ckiree.lowering.spec.expressions import Load, Operand, Poly, converted
from ckiree.lowering.spec.specs import Convolution, Elementwise, Gemm
from ckiree.lowering.spec.strides import count, is_wide, row_major

Main = TypeVar("Main", Gemm, Convolution)


@dataclass(frozen=True, kw_only=True)
class Detour(Generic[Main]):
    before: tuple[Elementwise, ...]
    main: Main
    after: tuple[Elementwise, ...] = ()
    scratch: dict[str, Poly] = field(default_factory=dict)  # Bytes, by buffer name.


def dense(name: str, dtype: DType, sizes: Mapping[str, int | Poly], most_elements: int | None = None) -> Load:
    return Load(name, dtype, row_major(sizes), is_wide(most_elements or count(sizes)))


def copy_of(
    source: Operand, sizes: Mapping[str, int | Poly], place: Load, most_elements: int | None = None
) -> Elementwise:
    return Elementwise(
        sizes={name: Poly.of(size) for name, size in sizes.items()},
        store=Store(place, converted(source.value, place.dtype)),
        guard=source.guard,
        most_elements=most_elements,
    )
