"""A convolution as a GEMM whose operands are gathered as they are read, with CK's choice of M, N and K."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ckiree.dialects.memory import VECTOR_BYTES
from ckiree.dialects.values import round_up
from ckiree.limits import LARGEST_SIZE
from ckiree.lowering.spec.expressions import Apply, Expr, Load, Operand, Poly, all_of, digits, flatten, in_range
from ckiree.lowering.spec.images import Planes, Sweep, Windows
from ckiree.lowering.spec.parts import Parts
from ckiree.lowering.spec.sizes import typical
from ckiree.lowering.spec.specs import Convolution, Gemm

Sizes = dict[str, int | Poly]
_LINE_BYTES = 128
_MOST_PADDING = _LINE_BYTES // VECTOR_BYTES


class _Path(NamedTuple):
    """What a `Sweep` says of the windows."""

    windows: int | Poly
    step: int
    taps: int | Poly
    tap_step: int
    first: int | Poly


def keeps_totals(conv: Convolution) -> bool:
    """Whether the GEMM's groups and columns are the result's groups and channels, and so its rows the pixels."""
    return conv.direction == "y" or conv.direction == "x" and all(axis.stride == 1 for axis in conv.axes)


def implicit_gemm(conv: Convolution) -> Gemm:
    conv = conv.for_kernel()
    if conv.direction == "x" and not all(axis.windows_tile for axis in conv.axes):
        return _backward_data(conv)
    pixels = {name: size for name, size in conv.sizes("y").items() if name not in ("g", "k")}
    patch = {name: size for name, size in conv.sizes("w").items() if name not in ("g", "k")}
    places = {f"i{n}": axis.input_at(Poly.of(f"o{n}"), Poly.of(f"f{n}")) for n, axis in enumerate(conv.axes)}
    if conv.direction == "x":  # Each input lies in one window, so an output pixel gives a whole patch of them.
        gradient, weights = Operand(conv.inputs["y"]), Operand(conv.inputs["w"])
        return _gemm(conv, gradient, weights, places, {"m": pixels, "n": patch, "k": {"k": conv.k}})
    checks = [in_range(place, axis.input) for place, axis in zip(places.values(), conv.axes) if axis.reads_padding]
    image = Operand(conv.inputs["x"].rewrite(places), all_of(checks))
    paths = [_Path(axis.output, axis.stride, axis.filter, axis.dilation, first=-axis.padding) for axis in conv.axes]
    if conv.direction == "y":
        gemm = _gemm(conv, image, Operand(conv.inputs["w"]), {}, {"m": pixels, "n": {"k": conv.k}, "k": patch})
        return replace(gemm, a=_as_windows(gemm.a, conv, "x", paths, Poly.of("g"), "mk"))
    gemm = _gemm(conv, Operand(conv.inputs["y"]), image, {}, {"m": {"k": conv.k}, "n": patch, "k": pixels})
    return replace(gemm, b=_as_windows(gemm.b, conv, "x", paths, Poly.of("g"), "kn"))


def image_by_image(conv: Convolution) -> Gemm | None:
    """A 1 x 1 layer whose channels come first, as a GEMM in which no line of an operand crosses into the next image."""
    if not conv.is_pointwise or conv.epilogue.totals:
        return None
    conv, same = conv.for_kernel(), {f"i{n}": Poly.of(f"o{n}") for n in range(len(conv.axes))}
    spatial = {f"o{n}": axis.output for n, axis in enumerate(conv.axes)}
    same |= {f"f{n}": Poly() for n in range(len(conv.axes))} | {"g": Poly()}
    inputs = {name: value.rewrite(same) for name, value in conv.inputs.items()}
    pixels = Poly.of(math.prod(spatial.values()))
    planes = {name: _planes(inputs[name], conv, name, spatial, pixels) for name in inputs if name != "w"}
    if not all(planes.values()):
        return None
    if conv.direction != "w":
        result, summed = ("k", "c") if conv.direction == "y" else ("c", "k")
        axes: dict[str, Mapping] = {
            "m": {result: getattr(conv, result)},
            "n": spatial,
            "k": {summed: getattr(conv, summed)},
        }
        gemm = _gemm(conv, Operand(inputs["w"]), Operand(inputs[conv.image]), same, axes | {"g": {"n": conv.batch}})
        return replace(
            gemm,
            groups=Poly.of(conv.batch),
            typical=(typical(conv.batch), gemm.typical[1], typical(pixels), gemm.typical[3]),
        )
    a, b = planes["y"], planes["x"]
    assert a and b
    if a.padded != b.padded or max(conv.most_pixels, typical(conv.batch * pixels)) * _MOST_PADDING > LARGEST_SIZE:
        return None
    return _gemm(conv, a, b, same, {"m": {"k": conv.k}, "n": {"c": conv.c}, "k": {"n": conv.batch, "p": a.padded}})


def _planes(image: Expr, conv: Convolution, name: str, spatial: Sizes, pixels: Poly) -> Planes | None:
    """The name "p" counts an image's pixels, if they lie side by side."""
    image, channel = image.flattened("p", spatial), "c" if name == "x" else "k"
    if not isinstance(image, Load) or not (linear := image.offset.linear_in(("n", channel, "p"))):
        return None
    origin, strides = linear
    if strides["p"].static != 1 or pixels.multiple() * image.dtype.bytes % VECTOR_BYTES:
        return None
    return Planes(
        image,
        in_range(Poly.of("p"), pixels),
        origin=replace(image, offset=origin),
        channel_stride=strides[channel],
        pixels=pixels,
        padded=Poly.of(round_up(pixels, _LINE_BYTES // image.dtype.bytes)),
        images=Poly.of(conv.batch),
        image_stride=strides["n"],
    )


def _as_windows(
    operand: Operand, conv: Convolution, image: str, paths: Sequence[_Path], group: Poly, names: str
) -> Operand:
    """If the image is stored with its channels side by side. `names` count the pixels and the patch."""
    load, sizes = conv.inputs[image], conv.sizes(image)
    if not isinstance(load, Load) or not (linear := load.offset.linear_in(sizes)):
        return operand
    (origin, strides), (_, *spatial, _, channel) = linear, sizes
    if strides[channel].static != 1 or strides["g"].static is None:
        return operand
    reaches = [reach for axis in conv.axes if (reach := axis.reach)]
    if len(reaches) < len(conv.axes):
        return operand
    sweeps = tuple(
        Sweep(
            size=Poly.of(sizes[name]),
            stride=strides[name],
            windows=Poly.of(path.windows),
            step=path.step,
            taps=Poly.of(path.taps),
            tap_step=path.tap_step,
            first=Poly.of(path.first),
            reach=reach,
        )
        for name, path, reach in zip(spatial, paths, reaches)
    )
    return Windows(
        operand.value,
        operand.guard,
        pixel=Poly.of(names[0]),
        patch=Poly.of(names[1]),
        origin=replace(load, offset=origin),
        images=Poly.of(conv.batch),
        image_stride=strides["n"],
        sweeps=sweeps,
        channels=sizes[channel],
        first_channel=group * strides["g"] * (conv.groups > 1),
        all_channels=(conv.groups - 1) * strides["g"].static + sizes[channel],
    )


def _weight_table(conv: Convolution) -> tuple[int, int] | None:
    """A row for each channel of one kind, if the weights are dense, and those of the other kind come last."""
    weights, sizes = conv.inputs["w"], conv.sizes("w")
    for outer, inner in ("kc", "ck"):
        order = {name: sizes[name] for name in ("g", outer, *list(sizes)[2:-1], inner)}
        if isinstance(weights, Load) and weights.offset.rewrite(flatten("all", order, weights)).name:
            return conv.groups * sizes[outer], conv.taps * sizes[inner]
    return None


def _backward_data(conv: Convolution) -> Gemm:
    """Each phase of the strides is a group with only the taps that reach it, so no zeros are multiplied."""
    phases = {f"p{n}": axis.phases_met for n, axis in enumerate(conv.axes)}
    places = digits("g", {"g": conv.groups, **phases})
    pixels: Sizes = {"n": conv.batch}
    taps: Sizes = {}
    checks, paths = [], []
    for n, axis in enumerate(conv.axes):
        phase = places[f"p{n}"]
        (first, taps[f"u{n}"]), period = axis.taps_of(phase), axis.tap_period
        pixels[f"j{n}"] = (Poly.of(axis.input + axis.stride - 1) - phase) // axis.stride
        first_output = axis.distance(phase, first, lift=axis.dilation) // axis.stride - axis.dilation
        places[f"i{n}"] = Poly.of(f"j{n}") * axis.stride + phase
        places[f"f{n}"] = first + Poly.of(f"u{n}") * period
        paths.append(_Path(pixels[f"j{n}"], 1, taps[f"u{n}"], -period * axis.dilation // axis.stride, first_output))
        places[f"o{n}"] = Poly.of(f"j{n}") + first_output + Poly.of(f"u{n}") * paths[-1].tap_step
        if (axis.filter, axis.stride, axis.padding, axis.input) != (1, 1, 0, axis.output):
            checks.append(in_range(places[f"o{n}"], axis.output))
    gradient = Operand(conv.inputs["y"].rewrite(places), all_of(checks))
    weights = Operand(conv.inputs["w"].rewrite(places), table=_weight_table(conv))
    axes: dict[str, Sizes] = {"m": pixels, "n": {"c": conv.c}, "k": {**taps, "k": conv.k}}
    gemm = _gemm(conv, gradient, weights, places, axes, math.prod(phases.values()))
    return replace(gemm, a=_as_windows(gemm.a, conv, "y", paths, places["g"], "mk"))


def _gemm(
    conv: Convolution, a: Operand, b: Operand, places: dict, axes: Mapping[str, Mapping], phases: int = 1
) -> Gemm:
    def flattened(user: Any) -> Any:
        is_computed = isinstance(user, Operand) and not user.guard and isinstance(user.value, Apply)
        if is_computed and Parts.of([user.value], user.indices):  # No load should divide for the sake of another.
            return user.rewrite({load: flattened(load) for load in user.find(Load)})
        return user.rewrite(
            {old: new for name, sizes in axes.items() for old, new in flatten(name, sizes, user).items()}
        )

    m, n, k = (math.prod(map(Poly.of, sizes.values()), start=Poly.of(1)) for sizes in map(axes.__getitem__, "mnk"))
    typical_m = typical(m) if m.is_size else typical(conv.elements("x")) // (conv.groups * conv.c * phases)
    typical_k = typical(k) if k.is_size else max(conv.taps // phases, 1) * conv.k
    return Gemm(
        groups=Poly.of(conv.groups * phases),
        m=m,
        n=n,
        k=k,
        a=flattened(a),
        b=flattened(b),
        sum_type=conv.sum_type,
        epilogue=conv.epilogue.rewrite(places).mapped(flattened),
        finishes=conv.finishes,
        elements=Poly.of(conv.elements(conv.direction)),
        most_elements=conv.most_elements(conv.direction),
        typical=(conv.groups * phases, typical_m, n.static or 0, typical_k),
        options=conv.options,
    )
