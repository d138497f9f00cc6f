"""Copies of f32 operands for wgmma's TF32, which reads only along the depth, and cuts bits off without rounding."""

from collections.abc import Iterator
from dataclasses import replace

from ckiree.dialects.dtypes import F32, I32
from ckiree.lowering.rewrites.detour import Detour, copy_of, dense
from ckiree.lowering.rewrites.repack import is_channels_last, ways_to_store
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Operand
from ckiree.lowering.spec.specs import Convolution

_SIGN_AND_EXPONENT, _TF32_BITS, _HALF_PLACE = -(1 << 23), -(1 << 13), 2.0**-11


def _masked(number: Expr, mask: int) -> Expr:
    bits = Apply("arith.andi", I32, (Apply("arith.bitcast", I32, (number,)), Const(mask, I32)))
    return Apply("arith.bitcast", F32, (bits,))


def nudged(value: Expr) -> Expr:
    """Cutting its bits off rounds to nearest. Half a place is added as a float, which keeps NaN."""
    return Apply("math.fma", F32, (_masked(value, _SIGN_AND_EXPONENT), Const(_HALF_PLACE, F32), value))


def rounded(value: Expr) -> Expr:
    return _masked(nudged(value), _TF32_BITS)


def copies_for_tf32(conv: Convolution) -> Iterator[Detour[Convolution]]:
    """Of the weights alone, where a kernel may round the image on its way in; and of both operands."""
    if not conv.options.may_round_to_tf32 or any(each.dtype != F32 for each in conv.inputs.values()):
        return
    if conv.direction == "w":
        return  # Transposing both images costs more than pieces do.
    (image,) = conv.inputs.keys() - {"w"}
    if is_channels_last(conv.inputs[image], conv.sizes(image)):
        yield from ways_to_store(_copying(conv, ["w"]))
    yield from ways_to_store(_copying(conv, [image, "w"]))


def _copying(conv: Convolution, names: list[str]) -> Detour[Convolution]:
    copies, inputs = [], dict(conv.inputs)
    for name in names:
        sizes, most = conv.sizes(name), conv.most_elements(name)
        if name == "w" and conv.direction == "x":  # The summed axes come last.
            sizes = {axis: sizes[axis] for axis in ("g", "c", *list(sizes)[2:-1], "k")}
        inputs[name] = place = dense(f"tf32_{name}", F32, sizes, most)
        copies.append(copy_of(Operand(rounded(conv.inputs[name])), sizes, place, most))
    options = replace(conv.options, precision="tf32") if len(names) == len(inputs) else conv.options
    return Detour(
        before=tuple(copies),
        main=replace(conv, inputs=inputs, options=options),
        scratch={each.store.place.buffer: each.elements * F32.bytes for each in copies},
    )
