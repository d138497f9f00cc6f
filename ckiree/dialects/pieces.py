"""f32 on the matrix units: a factor is the sum of two or three bf16 pieces, whose products are added up."""

import math

from iree.compiler.dialects import math as math_ops

from ckiree.dialects.convert import convert
from ckiree.dialects.dtypes import BF16, F32, I16, I32
from ckiree.dialects.values import Value, constant, pack, select

# Which pieces of the two factors meet, by their number. The smallest products come first, so that they are not cut off.
# Those that are left out lie below the last piece's last bit.
PRODUCTS = {1: ((0, 0),), 2: ((1, 0), (0, 1), (0, 0)), 3: ((2, 0), (1, 1), (0, 2), (1, 0), (0, 1), (0, 0))}
SCALES = {2: 1, 3: 2**23}  # Of the factors. Three pieces must hold every bit, and subnormal ones would lose some.
_UPPER_HALF, _SIGNED_ONE = 0xFFFF0000, 0xBF800000


def split(value: Value, count: int, *, cuda: bool) -> list[Value]:
    """All pieces but the last are cut off, since rounding could make them infinite.

    An infinity must not meet a later piece, which may be 0 or have the other sign. So it is the last piece, which meets
    only the other factor's first, and its earlier pieces are 1 with its sign.
    """
    value = value if SCALES[count] == 1 else value * SCALES[count]
    masks = (constant(each, I32, value.lanes) for each in (_UPPER_HALF, _SIGNED_ONE))
    mask, pieces = select(Value(math_ops.absf(value.ir), F32, value.lanes) < math.inf, *masks), []
    for _ in range(count - 1):
        bits = value.bitcast(I32) & mask
        pieces.append(pack(bits.bitcast(I16).elements()[1::2]).bitcast(BF16))
        value -= bits.bitcast(F32)
    return [*pieces, convert(value, BF16, cuda=cuda)]
