"""An f32 convolution as one of bf16 whose sums are three times as long, so that the 16-bit schedules run it."""

from dataclasses import replace

from ckiree.dialects.dtypes import BF16, F32
from ckiree.dialects.pieces import PRODUCTS
from ckiree.limits import MOST_RUN_TIME_PIXELS
from ckiree.lowering.spec.expressions import PIECES, Apply, Expr, Poly, digits, in_range
from ckiree.lowering.spec.sizes import extent
from ckiree.lowering.spec.specs import Convolution

_PAIRS = PRODUCTS[len(PIECES)]
_VECTOR = 8


def in_pieces(conv: Convolution) -> Convolution | None:
    """Each pair of pieces has channels of its own, or for the weights' gradient, images."""
    is_allowed = conv.options.precision and all(each.dtype == F32 for each in conv.inputs.values())
    if not is_allowed or conv.taps == 1 or conv.most_pixels * len(_PAIRS) > MOST_RUN_TIME_PIXELS:
        return None
    if conv.direction == "w":
        name, places = "n", digits("n", {"n": conv.batch, "pair": len(_PAIRS)})
        longer = replace(conv, batch=extent(conv.batch * len(_PAIRS)), most_pixels=conv.most_pixels * len(_PAIRS))
    else:
        name = "c" if conv.direction == "y" else "k"
        if (channels := getattr(conv, name)) % _VECTOR:
            return None
        # Vectors take turns, so that the same threads read each one again.
        places = digits(name, {"vector": channels // _VECTOR, "pair": len(_PAIRS), "lane": _VECTOR})
        places[name] = places["vector"] * _VECTOR + places["lane"]
        longer = replace(conv, **{name: channels * len(_PAIRS)})

    def factor(side: int, value: Expr) -> Expr:
        first, second = (Apply(op, BF16, (value.rewrite({name: places[name]}),)) for op in PIECES)
        its_turn = Poly.of(places["pair"]) - [pair[side] for pair in _PAIRS].index(1)
        return Apply("arith.select", BF16, (in_range(its_turn, 1), second, first))

    inputs = {tensor: factor(side, value) for side, (tensor, value) in enumerate(conv.inputs.items())}
    return replace(longer, inputs=inputs, options=replace(conv.options, precision=None))
