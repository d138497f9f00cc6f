"""Specs that read one tensor between them: a layer's two gradients, or a convolution and what computes its image."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce

from ckiree.lowering.rewrites.detour import Detour, copy_of, dense
from ckiree.lowering.spec.expressions import (
    Apply,
    Const,
    Expr,
    Load,
    Operand,
    Poly,
    Sum,
    added,
    all_of,
    converted,
    in_range,
)
from ckiree.lowering.spec.parts import Parts
from ckiree.lowering.spec.specs import Convolution, Elementwise, Options, Spec, buffers_of, sizes_of
from ckiree.lowering.spec.strides import static_strides
from ckiree.lowering.spec.terms import with_terms

MOST_RECOMPUTED_TAPS = 9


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
    if conv.direction == "w" or conv.weights_gradient or not conv.is_pointwise or conv.options != Options():
        return None
    if not isinstance(load := conv.inputs[conv.image], Load) or not (value := _produced(conv, load, producer)):
        return None
    joined = with_terms(replace(conv, inputs=conv.inputs | {conv.image: value}))
    return None if load.buffer in buffers_of(joined) else replace(joined, operand_copy=load)


def without_stored_y(both: Convolution, producer: Spec) -> Convolution | None:
    """A layer's two gradients, with y computed on its way in: by elementwise work, or by the layer's forward pass."""
    if not isinstance(load := both.inputs["y"], Load):
        return None
    if isinstance(producer, Convolution) and _is_forward_of(both, load, producer):
        both, value = replace(both, recomputed_y=producer.epilogue.stores[0].value), _spelt_out(producer)
    elif isinstance(producer, Elementwise) and (produced := _produced(both, load, producer)):
        value = produced
    else:
        return None
    data, weights = (with_terms(replace(each, inputs=each.inputs | {"y": value})) for each in apart(both))
    joined = replace(data, weights_gradient=weights)
    return None if load.buffer in buffers_of(joined) else joined


def _produced(conv: Convolution, load: Load, producer: Elementwise) -> Expr | None:
    """What the producer stores where the convolution loads its image, if that is all of it."""
    place, value = producer.store.parts
    if sizes_of(conv) or sizes_of(producer) or producer.elements.static != conv.elements(conv.image):
        return None
    if load.buffer != place.buffer or producer.guard or not isinstance(value, Apply):
        return None
    sizes = {name: size.static or 0 for name, size in producer.sizes.items()}
    places = _same_element(place, sizes, load, conv.sizes(conv.image))
    return value.rewrite(places) if places else None


def _is_forward_of(both: Convolution, y: Load, conv: Convolution) -> bool:
    """Whether it is a short depthwise filter on the gradients' own x and w, which stores only their y."""
    is_alike = all(conv.sizes(name) == both.sizes(name) for name in "xwy") and conv.axes == both.axes
    if conv.direction != "y" or not is_alike or conv.c * conv.k > 1 or conv.taps > MOST_RECOMPUTED_TAPS:
        return False
    store, *others = conv.epilogue.stores
    parts = Parts.of([store.value], list(conv.sizes("y"))[1:-2], sums=1)
    if others or not parts or not parts.streams or (conv.sum_type, conv.options) != (both.sum_type, both.options):
        return False
    ones = {name: 0 for tensor in "xwy" for name, size in conv.sizes(tensor).items() if size == 1}
    pairs = (store.place, y), (conv.inputs["w"], both.inputs["w"]), (conv.inputs["x"], apart(both)[1].inputs["x"])
    return all(own.rewrite(ones) == theirs.rewrite(ones) for own, theirs in pairs)


def _spelt_out(forward: Convolution) -> Expr:
    """What a depthwise layer stores, as a function of its operands' elements."""
    dtype, products = forward.sum_type, []
    for taps in itertools.product(*(range(axis.filter) for axis in forward.axes)):
        places, tests = dict[str, Poly | int](c=0), []
        for number, (axis, tap) in enumerate(zip(forward.axes, taps)):
            index = axis.input_at(Poly.of(f"o{number}"), tap)
            tests.append(in_range(index, axis.input))
            safe = Apply("arith.select", index.dtype, (tests[-1], index, Poly()))
            places |= {f"i{number}": Poly.of(safe), f"f{number}": tap}
        factors = tuple(converted(each.rewrite(places), dtype) for each in forward.inputs.values())
        product: Expr = Apply("arith.mulf" if dtype.is_float else "arith.muli", dtype, factors)
        is_inside = all_of(tests)
        products.append(Apply("arith.select", dtype, (is_inside, product, Const(0, dtype))) if is_inside else product)
    return forward.epilogue.stores[0].value.rewrite({Sum(0, dtype): reduce(added, products)})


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
