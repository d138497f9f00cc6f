"""CK's names for special convolutions. They are recognised from the problem; a tile may name one that holds."""

from ckiree.errors import TileError
from ckiree.lowering.spec.specs import Convolution

_RULES = {
    "Filter1x1Stride1Pad0": "a filter of 1, a stride of 1 and no padding on every axis",
    "Filter1x1Pad0": "a filter of 1 and no padding on every axis",
    "Filter3x3": "a filter of 3 on every axis and one channel per group",
    "OddC": "an odd number of channels per group",
}


def recognise(conv: Convolution) -> str:
    """The narrowest specialization that holds."""
    pointwise = all(axis.filter == 1 and not axis.reads_padding for axis in conv.axes)
    holds = {
        "Filter1x1Stride1Pad0": pointwise and all(axis.stride == 1 for axis in conv.axes),
        "Filter1x1Pad0": pointwise,
        "Filter3x3": conv.c == 1 and all(axis.filter == 3 for axis in conv.axes),
        "OddC": conv.c % 2 == 1,
        "Default": True,
    }
    named = conv.options.tile and conv.options.tile.specialization
    if named and not holds.get(named):
        raise TileError(f"tile specialization={named!r} does not hold: it needs {_RULES.get(named, 'a GEMM')}")
    return next(name for name, true in holds.items() if true)
