"""A thread's sums for the weights and the bias, and the forward sums that it takes again from their factor."""

import itertools
from typing import NamedTuple

from ckiree.dialects.control import branch
from ckiree.dialects.values import Bool, Int, Value, constant, fma, select
from ckiree.lowering.schedules.direct.filters import Weights, filter_keys
from ckiree.lowering.schedules.direct.images import Pixels
from ckiree.lowering.schedules.direct.schedule import Division
from ckiree.lowering.schedules.direct.walk import Loads, Reads, Walk, widened


class Sums(NamedTuple):
    """Each is empty unless the kernel finds that gradient."""

    weights: Weights
    bias: list[Value]


class Gradient(NamedTuple):
    """The sums so far, and the rows of their factor that later steps also meet."""

    sums: Sums
    carried: Pixels


def _zero(work: Division) -> Value:
    return constant(0, work.conv.sum_type, work.schedule.channels)


def zero_sums(work: Division) -> Sums:
    keys = filter_keys(work) if work.sums_weights or work.sums_both else []
    return Sums(dict.fromkeys(keys, _zero(work)), [_zero(work)] if work.conv.bias_gradient else [])


def start_gradient(walk: Walk, sums: Sums) -> Gradient:
    if not walk.factor:
        return Gradient(sums, {})
    rows, zero = walk.work.walk.carried, _zero(walk.work)
    before = widened(walk.read_factor(walk.start, rows))[walk.factor]
    return Gradient(sums, {pixel: before.get(pixel, zero) for pixel in walk.factor_pixels(rows)})


def add_to_gradient(walk: Walk, reads: Reads, gradient: Gradient, is_own: Bool = True) -> Gradient:
    """Adds a step's products, unless another segment does."""
    if not walk.factor:
        return gradient
    factors, sources = gradient.carried | reads[walk.factor], reads[walk.source]

    def added() -> Sums:
        sums = dict(gradient.sums.weights)
        for value, pixel, key in walk.products(sources):
            if pixel in factors:
                sums[key] = fma(value, factors[pixel], sums[key])
        own = [sources[each] for each in itertools.product(*(w.share for w in walk.work.windows)) if each in sources]
        return Sums(sums, [sum(own, so_far) for so_far in gradient.sums.bias])

    zero = _zero(walk.work)
    carried = {pixel: factors.get(walk.earlier(pixel, 1), zero) for pixel in gradient.carried}
    return Gradient(branch(is_own, added, lambda: gradient.sums, gradient.sums), carried)


def recomputed(walk: Walk, step: Int, loads: Loads, gradient: Gradient, weights: Weights) -> Reads:
    """A step's operands, where the source follows from the forward pass's sums."""
    assert walk.factor
    windows, fresh = walk.work.windows, walk.factor.widen(loads[walk.factor])
    factors, inside = gradient.carried | fresh, walk.factor_masks(step, [*gradient.carried, *fresh])
    sums = dict.fromkeys((pixel for run in loads[walk.source] for pixel in run.pixels), _zero(walk.work))
    for source, (tap, channel) in itertools.product(itertools.product(*(each.sources for each in windows)), weights):
        pixel = tuple(window.axis.input_at(*pair) for window, *pair in zip(windows, source, tap))
        if source in sums and pixel in inside:
            # Padding must not meet a weight that is not finite. Many pixels share a mask, and so this choice.
            sums[source] = fma(factors[pixel], select(inside[pixel], weights[tap, channel], 0), sums[source])
    return {walk.source: walk.source.widen(loads[walk.source], sums), walk.factor: fresh}
