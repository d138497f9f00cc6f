"""Specs that read one tensor between them: a layer's two gradients, or a convolution and what computes its image."""

from collections.abc import Mapping
from dataclasses import replace

from ckiree.lowering.rewrites.detour import Detour, copy_of, dense
from ckiree.lowering.spec.expressions import Apply, Load, Operand, Poly
from ckiree.lowering.spec.specs import Convolution, Elementwise, Options, Spec, buffers_of, sizes_of
from ckiree.lowering.spec.strides import static_strides
from ckiree.lowering.spec.terms import with_terms


def together(first: Spec, second: Spec) -> Convolution | None:
    """None unless they are the two gradients of one convolution, in either order."""
    found = {each.direction: each for each in (first, second) if isinstance(each, Convolution)}
    if found.keys() != {"x", "w"} or sizes_of(first) or sizes_of(second):
        return None
    data, weights = found["x"], found["w"]
    is_alike = all(data.sizes(name) == weights.sizes(name) for name in "xwy") and data.axes == weights.axes
    is_free = all(each.options == Options(precision=each.options.precision) for each in found.values())
    if not (is_alike and is_free and data.inputs["y"] == weights.inputs["y"] and data.sum_type == weights.sum_type):
        return None
    return (
        None
        if data.weights_gradient or data.operand_copy or not data.elements("y")
        else replace(data, weights_gradient=weights)
    )


def apart(both: Convolution) -> tuple[Convolution, Convolution]:
    assert both.weights_gradient
    return replace(both, weights_gradient=None), both.weights_gradient


def written_once(both: Convolution) -> Detour[Convolution] | None:
    """With a copy of the output's gradient, if that is computed."""
    value, sizes = both.inputs["y"], both.sizes("y")
    if isinstance(value, Load):
        return None
    place = dense("written_y", value.dtype, sizes)
    data, weights = (with_terms(replace(each, inputs=each.inputs | {"y": place})) for each in apart(both))
    copy = copy_of(Operand(value), sizes, place)
    main = replace(data, weights_gradient=weights)
    return Detour(before=(copy,), main=main, scratch={place.buffer: copy.elements * place.dtype.bytes})


def computing(conv: Convolution, producer: Elementwise) -> Convolution | None:
    """The convolution with the producer's work done on its image's way in. None unless it reads each result once."""
    if conv.direction == "w" or conv.weights_gradient or not conv.is_pointwise or sizes_of(conv) or sizes_of(producer):
        return None
    load, (place, value) = conv.inputs[conv.image], producer.store.parts
    if not isinstance(load, Load) or load.buffer != place.buffer or producer.guard or not isinstance(value, Apply):
        return None
    sizes = {name: size.static or 0 for name, size in producer.sizes.items()}
    if producer.elements.static != conv.elements(conv.image) or conv.options != Options():
        return None
    if not (places := _same_element(place, sizes, load, conv.sizes(conv.image))):
        return None
    joined = with_terms(replace(conv, inputs=conv.inputs | {conv.image: value.rewrite(places)}))
    return None if load.buffer in buffers_of(joined) else replace(joined, operand_copy=load)


def _same_element(
    place: Load, sizes: Mapping[str, int], load: Load, load_sizes: Mapping[str, int]
) -> dict[str, Poly] | None:
    """The names of `place` in those of `load`, if each of its axes is a whole run of the load's."""
    ours, theirs = static_strides(place.offset, sizes), static_strides(load.offset, load_sizes)
    if not ours or not theirs or ours[0] or theirs[0]:
        return None
    places, inner = dict.fromkeys(sizes, Poly()), sorted(theirs[1], key=theirs[1].__getitem__)
    for name, stride in sorted(ours[1].items(), key=lambda axis: axis[1]):
        covered = 1
        while covered < sizes[name] and inner and theirs[1][inner[0]] == stride * covered:
            places[name] += Poly.of(inner[0]) * covered
            covered *= load_sizes[inner.pop(0)]
        if covered != sizes[name]:
            return None
    return places
