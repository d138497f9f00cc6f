"""A layer's two gradients as one spec. They read the same tensor, so one kernel may find both."""

from dataclasses import replace

from ckiree.lowering.rewrites.detour import Detour, copy_of, dense
from ckiree.lowering.spec.expressions import Load, Operand
from ckiree.lowering.spec.specs import Convolution, Options, Spec, sizes_of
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
    return None if data.weights_gradient or not data.elements("y") else replace(data, weights_gradient=weights)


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
