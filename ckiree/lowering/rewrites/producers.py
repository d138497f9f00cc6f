"""A GEMM whose computed operands are written out first. Fused, each is computed again for every tile that reads it."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

from ckiree.dialects.dtypes import common_type
from ckiree.lowering.rewrites.detour import Detour, copy_of, dense
from ckiree.lowering.spec.expressions import Derived, Load, Name, Operand, Poly
from ckiree.lowering.spec.specs import Convolution, Elementwise, Gemm, typical
from ckiree.lowering.spec.strides import distance, main_load, sharers


def written_out(gemm: Gemm) -> Iterator[Detour[Gemm]]:
    """With both operands copied, and with each alone, as far as they are no plain matrices of one type."""
    found = {name: copy for name in "ab" if (copy := _copy(gemm, name))}
    for names in (each for count in (2, 1) for each in combinations(found, count)):
        copies = [found[name][0] for name in names]
        yield Detour(
            before=tuple(copies),
            main=replace(gemm, **{name: found[name][1] for name in names}),  # type: ignore[arg-type]
            scratch={each.store.place.buffer: each.elements * each.store.place.dtype.bytes for each in copies},
        )


def read_bytes(gemm: Gemm) -> int:
    """About those of the buffers behind the operands."""
    groups, m, n, k = gemm.typical
    sizes = {"g": groups, "m": m, "n": n * gemm.parts, "k": k}
    total = 0
    for load in (load for each in (gemm.a, gemm.b) for load in each.find(Load)):
        names = {"g" if name == "start" else name for name in load.names}
        total += load.dtype.bytes * math.prod(sizes.get(name, 1) for name in names)
    return total


def image_bytes(conv: Convolution) -> int:
    """Those of the images that a convolution reads and writes, at typical sizes."""
    conv, moved = conv.typical, dict[Load, int]()
    for name in "xy":
        sizes = conv.sizes(name)
        loads = conv.inputs[name].find(Load) if name in conv.inputs else conv.epilogue.loads
        loads = loads + [each.place for each in conv.epilogue.stores if name == conv.direction]
        moved |= {load: load.dtype.bytes * math.prod(sizes.get(each, 1) for each in load.names) for load in loads}
    return sum(moved.values())


def _is_gathered_in_depth(gemm: Gemm, operand: Operand) -> bool:
    """Every tile would read its indices again in every step."""
    return gemm.k.name == "count" and any(
        "k" in each.names for load in operand.find(Load) for each in load.offset.find(Load)
    )


def _is_quantised(operand: Operand) -> bool:
    """Such weights were made small to save memory, so they get no wider copy."""
    loads = operand.value.find(Load)
    has_blocks = any(sharers(load) > 1 for load in loads) and any(load.dtype.bits == 8 for load in loads)
    return has_blocks or any(load.dtype.is_packed for load in loads)


def _copy(gemm: Gemm, name: str) -> tuple[Elementwise, Operand] | None:
    """The copy of an operand, and the operand that reads it."""
    operand, (a, b) = getattr(gemm, name), (gemm.a.value.dtype, gemm.b.value.dtype)
    dtype = a if a == b else operand.value.dtype if a.is_fp8 and b.is_fp8 else common_type(a, b, gemm.sum_type)
    if (
        operand.plain
        and operand.value.dtype == dtype
        and not _is_gathered_in_depth(gemm, operand)
        or _is_quantised(operand)
    ):
        return None
    columns = gemm.column.rewrite({"n": gemm.n - 1, "part": gemm.parts - 1}) + 1
    sizes = {"k": gemm.k, **({"m": gemm.m} if name == "a" else {"n": columns})}

    # The groups' ragged ranges are copied as one.
    shifts = {axis: Poly.of(axis) + Poly.of("start") for axis, size in sizes.items() if size.name == "count"}
    whole = operand.rewrite({"start": 0})
    if gemm.ragged and shifts:
        sizes |= dict.fromkeys(shifts, gemm.ragged.limit)
    if whole.rewrite(shifts) != operand or "count" in whole.names:
        return None

    load = main_load(whole.value, {axis: typical(size) for axis, size in sizes.items()})
    is_k_major = dtype.bits != 16 or distance(load, "k") <= min(distance(load, axis) for axis in sizes)
    sizes = ({"g": gemm.groups} if "g" in whole.names else {}) | dict(reversed(sizes.items()) if is_k_major else sizes)
    if not all(isinstance(each, Name) and "." in each.text for size in sizes.values() for each in size.children):
        return None  # Only the device knows its size.
    if gemm.ragged and shifts:
        groups, m, _, k = gemm.typical
        sizes |= {axis: Derived.of("planned", gemm.ragged.limit, groups * (k if axis == "k" else m)) for axis in shifts}
    place = dense(f"written_{name}", dtype, sizes)
    return copy_of(whole, sizes, place), Operand(place.rewrite(shifts))
