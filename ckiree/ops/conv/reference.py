"""Grouped convolution in NumPy, as one matrix product for each filter tap."""

import math
from typing import Any

import numpy as np

from ckiree.ops.conv.problem import ARGUMENTS, RESULTS, Conv


def linear(problem: Conv, inputs: dict[str, Any], alpha: float) -> list[np.ndarray]:
    """alpha * convolution + bias, from float64 inputs."""
    sizes, result = problem.sizes(), RESULTS[problem.direction]
    tensors = {result: np.zeros([sizes[index] for index in _standard_indices(problem, result)])}
    for tensor, name in ARGUMENTS[problem.direction].items():
        tensors[tensor] = _to_standard(problem, tensor, inputs[name])
    x, w, y = (tensors[name] for name in "xwy")
    pixels = (sizes["g"], sizes["n"] * math.prod(problem.output_size))
    y_rows = y.reshape(*pixels, sizes["k"])
    window_shape = (*y.shape[:-1], sizes["c"])
    for tap in np.ndindex(*problem.filter_size):
        in_y, in_x = zip(*(_reach(problem, axis, at) for axis, at in enumerate(tap)))
        weights = w[:, :, *tap]
        if result == "x":
            x[:, :, *in_x] += (y_rows @ weights).reshape(window_shape)[:, :, *in_y]
            continue
        window = np.zeros(window_shape)  # Padding all of x could take far more memory than the problem does.
        window[:, :, *in_y] = x[:, :, *in_x]
        if result == "y":
            y_rows += window.reshape(*pixels, sizes["c"]) @ weights.mT
        else:
            weights += y_rows.mT @ window.reshape(*pixels, sizes["c"])
    values = tensors[result]
    values *= alpha
    if "bias" in inputs:
        indices = _standard_indices(problem, result)
        values += inputs["bias"].reshape([sizes[index] if index in problem.bias_axes else 1 for index in indices])
    return [_from_standard(problem, result, values)]


def terms(problem: Conv, inputs: dict[str, Any]) -> list[Any]:
    """How many products each element of the result adds up, at most."""
    sizes, taps = problem.sizes(), math.prod(problem.filter_size)
    counts = {"y": taps * sizes["c"], "x": taps * sizes["k"], "w": sizes["n"] * math.prod(problem.output_size)}
    return [counts[RESULTS[problem.direction]]]


def _reach(problem: Conv, axis: int, tap: int) -> tuple[slice, slice]:
    """Along one axis, the outputs at which a tap meets no padding, and the inputs that it meets there."""
    stride, shift = problem.stride[axis], tap * problem.dilation[axis] - problem.padding[axis][0]
    first = max(0, -(shift // stride))
    end = max(first, min(problem.output_size[axis], -((shift - problem.input_size[axis]) // stride)))
    return slice(first, end), slice(first * stride + shift, end * stride + shift, stride)


def _standard_indices(problem: Conv, tensor: str) -> list[str]:
    """x is [g, n, *input, c], w is [g, k, *filter, c] and y is [g, n, *output, k]."""
    outer, spatial, inner = list({"x": "nic", "w": "kfc", "y": "nok"}[tensor])
    return ["g", outer, *(f"{spatial}{axis}" for axis in range(problem.rank)), inner]


def _given_indices(problem: Conv, tensor: str) -> list[str]:
    return [index for axis in problem.axes(tensor) for index in axis]


def _to_standard(problem: Conv, tensor: str, array: np.ndarray) -> np.ndarray:
    sizes, given = problem.sizes(), _given_indices(problem, tensor)
    unfolded = array.reshape([sizes[index] for index in given])
    return np.ascontiguousarray(unfolded.transpose([given.index(each) for each in _standard_indices(problem, tensor)]))


def _from_standard(problem: Conv, tensor: str, array: np.ndarray) -> np.ndarray:
    standard = _standard_indices(problem, tensor)
    unfolded = array.transpose([standard.index(each) for each in _given_indices(problem, tensor)])
    return unfolded.reshape(problem.shape(tensor))
