"""Recognises the ops that have a schedule, and reads each with its producers and consumers into a spec."""

from typing import Any

from iree.compiler.dialects import linalg

from ckiree.lowering.reading.conv import read_conv
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.reading.gemm import read_gemm
from ckiree.lowering.reading.groups import read_groups
from ckiree.lowering.reading.product import Product
from ckiree.lowering.reading.reduction import read_reduction
from ckiree.lowering.reading.tracer import Tracer, Unsupported, subscripts


def read(tracer: Tracer, op: Any) -> Match:
    """The match whose root is `op`. Raises Unsupported if there is none."""
    if op.name == "scf.for":
        return read_groups(tracer, op)
    maps = subscripts(op)
    if maps is None:
        raise Unsupported("an op that is no structured linalg op")
    try:
        product = Product.read(tracer, op)
        return (read_gemm if all(index.name for each in maps for index in each) else read_conv)(product)
    except Unsupported:
        # A reduction over no axis looks elementwise, so it says what it is.
        if linalg.get_indexing_maps(op)[len(maps) - 1].value.is_permutation and "ck.reduction" not in op.attributes:
            raise
    return read_reduction(tracer, op)
