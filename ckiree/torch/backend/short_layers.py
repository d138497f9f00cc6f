"""Finds what one kernel can do beside a short depthwise layer's two gradients: the bias's, and the forward pass."""

import functools
import math

from ckiree.lowering.rewrites.operands import MOST_RECOMPUTED_TAPS
from ckiree.torch.backend.arrays import Array, Convolved, Map, Sum, is_widening

_MOST_DEPTH = 24  # Of the maps in an activation and its gradient. They are walked by recursion.


def is_short_depthwise(array: Array) -> bool:
    """Whether it is the data gradient of such a layer, whose weights have a gradient too."""
    if not isinstance(array, Convolved) or not array.weights_gradient:
        return False
    problem, sizes = array.problem, array.problem.sizes()
    is_dense = {*problem.stride, *problem.dilation} == {1}
    return is_dense and sizes["c"] * sizes["k"] == 1 and math.prod(problem.filter_size) <= MOST_RECOMPUTED_TAPS


def is_bias_gradient(total: Array, data_gradient: Array) -> bool:
    """Whether it is the sum of the other's operand for each channel."""
    if not isinstance(total, Sum) or not is_short_depthwise(data_gradient):
        return False
    return total.reads[0] == data_gradient.reads[0] and {index.name for index in total.kept} - {""} == {"d1"}


def is_a_bias_gradient(array: Array) -> bool:
    return isinstance(array, Sum) and any(is_bias_gradient(array, each) for each in array.operands[0].readers)


def is_forward(array: Array, data_gradient: Array) -> bool:
    """Whether it is the result of the other's layer, taken again in the backward pass."""
    is_result = isinstance(array, Convolved) and array.problem.direction == "fwd"
    return is_result and array.reads[1] == data_gradient.reads[1]


def beside_recomputed(data_gradient: Array) -> set[Array]:
    """What else its operand is computed from, if that follows from the layer's own result."""
    found: set[Array] = set()

    @functools.cache
    def follows(array: Array, depth: int = 0) -> bool:
        if not isinstance(array, Map) or depth > _MOST_DEPTH:
            return is_forward(array, data_gradient)
        others = [each for each in array.operands if not follows(each, depth + 1)]
        if len(others) < len(array.operands):
            found.update(each.operands[0] if is_widening(each) else each for each in others)
        return len(others) < len(array.operands)

    return found if is_short_depthwise(data_gradient) and follows(data_gradient.operands[0]) else set()
