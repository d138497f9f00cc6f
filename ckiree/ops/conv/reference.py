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
    x, w, y = np.pad(tensors["x"], [(0, 0), (0, 0), *problem.padding, (0, 0)]), tensors["w"], tensors["y"]
    pixels = (sizes["g"], sizes["n"] * math.prod(problem.output_size))
    y_rows = y.reshape(*pixels, sizes["k"])
    for tap in np.ndindex(*problem.filter_size):
        axes = zip(tap, problem.dilation, problem.stride, problem.output_size)
        window = x[:, :, *(slice(at * gap, at * gap + (size - 1) * step + 1, step) for at, gap, step, size in axes)]
        weights = w[:, :, *tap]
        if result == "x":
            window += (y_rows @ weights).reshape(window.shape)
        elif result == "y":
            y_rows += window.reshape(*pixels, sizes["c"]) @ weights.mT
        else:
            weights += y_rows.mT @ window.reshape(*pixels, sizes["c"])
    image = x[:, :, *(slice(before, before + size) for (before, _), size in zip(problem.padding, problem.input_size))]
    values = alpha * {"x": image, "w": w, "y": y}[result]
    if "bias" in inputs:
        indices = _standard_indices(problem, result)
        values += inputs["bias"].reshape([sizes[index] if index in problem.bias_axes else 1 for index in indices])
    return [_from_standard(problem, result, values)]


def terms(problem: Conv, inputs: dict[str, Any]) -> list[Any]:
    """How many products each element of the result adds up, at most."""
    sizes, taps = problem.sizes(), math.prod(problem.filter_size)
    counts = {"y": taps * sizes["c"], "x": taps * sizes["k"], "w": sizes["n"] * math.prod(problem.output_size)}
    return [counts[RESULTS[problem.direction]]]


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
