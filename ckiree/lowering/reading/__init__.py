"""Recognises the ops that have a schedule, and reads each with its producers and consumers into a spec."""

from typing import Any

from ckiree.dialects import attributes
from ckiree.dialects.tile import Tile
from ckiree.lowering.reading.conv import read_conv
from ckiree.lowering.reading.elementwise import read_elementwise
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.reading.gemm import read_gemm
from ckiree.lowering.reading.groups import read_groups
from ckiree.lowering.reading.operations import Unsupported, is_structured, reduces, repeats_a_loop, subscripts
from ckiree.lowering.reading.product import Product
from ckiree.lowering.reading.reduction import read_reduction
from ckiree.lowering.reading.tracer import Tracer


def may_be_root(op: Any) -> bool:
    """Whether `op` is a loop or combines elements. Others, such as a reduction over no axis, must be marked."""
    is_marked = "ck.reduction" in op.attributes or "ck.elementwise" in op.attributes
    return op.name == "scf.for" or reduces(op) or is_marked and is_structured(op)


def read(tracer: Tracer, op: Any) -> Match:
    """The match whose root is `op`. Raises Unsupported if there is none."""
    if op.name == "scf.for":
        return read_groups(tracer, op)
    if "ck.elementwise" in op.attributes and "ck.tile" not in op.attributes:
        return read_elementwise(tracer, op)
    maps = subscripts(op) or []
    if repeats_a_loop(maps[-1]):
        raise Unsupported("an op that writes only a diagonal")
    try:
        product = Product.read(tracer, op)
        return (read_gemm if all(index.name for each in maps for index in each) else read_conv)(product)
    except Unsupported:
        # A contraction's tile cannot steer a reduction, so the reason that matters is this one.
        if isinstance(tile := attributes.read(op.attributes, "ck.tile"), dict) and tile.keys() & vars(Tile()):
            raise
    return read_reduction(tracer, op)
