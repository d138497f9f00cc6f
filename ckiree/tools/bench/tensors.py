"""A problem's inputs as PyTorch tensors, made on the device."""

from typing import Any

import numpy as np
import torch

from ckiree.ops import Conv, Experts, GroupedGemm
from ckiree.ops.problem import ArrayType, Problem
from ckiree.ops.samples import SMALL_EXPONENTS, group_sizes, top_choices

_LARGEST_INTEGER = 8
_TOP = 8  # Of a GEMM's groups, each token takes so many, or a quarter if that is fewer.


def sample_tensors(problem: Problem, device: str, routing: str) -> dict[str, Any]:
    torch.manual_seed(0)

    def sample(name: str, array: ArrayType) -> torch.Tensor:
        dtype = getattr(torch, array.dtype)
        if isinstance(problem, GroupedGemm) and name == "offsets":
            return torch.tensor(routed_sizes(problem, routing).cumsum(), dtype=dtype, device=device)
        if isinstance(problem, GroupedGemm) and name == "gather":
            return torch.randint(problem.a.shape[0], array.shape, dtype=dtype, device=device)
        if isinstance(problem, Experts) and name == "index":
            return torch.tensor(routed_index(problem, routing), dtype=dtype, device=device)
        if array.dtype == "uint8":
            least, most = SMALL_EXPONENTS if "scale" in name else (0, 255)
            return _as_type(torch.randint(least, most + 1, _stored_shape(array), dtype=dtype, device=device), array)
        drawn = torch.bfloat16 if array.element.is_fp8 or not array.element.is_float else dtype
        stored = torch.empty(_stored_shape(array), dtype=drawn, device=device)
        stored.uniform_(0.5 if name.startswith("scale") else -1, 1)
        if isinstance(problem, Experts) and name in ("up", "down"):  # As in a model, the sums stay near 1.
            stored *= 3 / array.shape[1] ** 0.5
        return _as_type(stored if array.element.is_float else stored * _LARGEST_INTEGER, array)

    return {
        name: [sample(name, each) for each in given] if isinstance(given, tuple) else sample(name, given)
        for name, given in problem.inputs().items()
    }


def filled_outputs(problem: Problem, device: str, value: float) -> list[torch.Tensor]:
    return [_as_type(torch.full(_stored_shape(each), float(value), device=device), each) for each in problem.outputs()]


def _stored_shape(array: ArrayType) -> list[int]:
    return [array.shape[axis] for axis in array.order]


def _as_type(stored: torch.Tensor, array: ArrayType) -> torch.Tensor:
    return stored.to(getattr(torch, array.dtype)).permute(np.argsort(array.order).tolist())


def routed_sizes(problem: GroupedGemm, routing: str) -> np.ndarray:
    """Each group's rows: "skewed" gives one group half of them, and "sparse" leaves seven groups in eight empty."""
    return _sizes(problem.shapes[0][0 if problem.form == "ragged_m" else 2], problem.groups, routing)


def routed_index(problem: Experts, routing: str) -> np.ndarray:
    random = np.random.default_rng(0)
    if routing == "top-k":
        return top_choices(problem.x.shape[0], problem.experts, problem.top, random)
    chosen = np.repeat(np.arange(problem.experts), _sizes(problem.rows, problem.experts, routing))
    return random.permutation(chosen).reshape(problem.index.shape)


def _sizes(rows: int, groups: int, routing: str) -> np.ndarray:
    random = np.random.default_rng(0)
    if routing == "top-k":
        top = max(1, min(_TOP, groups // 4))
        return np.bincount(top_choices(-(-rows // top), groups, top, random).ravel()[:rows], minlength=groups)
    favoured = rows // 2 if routing == "skewed" and groups > 1 else 0
    used = max(1, groups // 8) if routing == "sparse" else groups - bool(favoured)
    sizes = np.append(group_sizes(rows - favoured, used, random), [favoured] * (groups - used)).astype(np.int64)
    return sizes if routing == "uneven" else random.permutation(sizes)


def channels_first(problem: Conv, tensor: str, array: torch.Tensor) -> torch.Tensor:
    """The image "x" or "y", or the weights "w", with the axes that PyTorch's convolutions take."""
    return _in_layout(problem, tensor, array, problem.layout, "NC" + "DHW"[-problem.rank :])


def from_channels_first(problem: Conv, tensor: str, array: torch.Tensor) -> torch.Tensor:
    return _in_layout(problem, tensor, array, "NC" + "DHW"[-problem.rank :], problem.layout)


def _in_layout(problem: Conv, tensor: str, array: torch.Tensor, old: str | None, new: str | None) -> torch.Tensor:
    sizes = problem.sizes()
    given, wanted = ([index for axis in problem.axes(tensor, each) for index in axis] for each in (old, new))
    unfolded = array.reshape([sizes[index] for index in given]).permute([given.index(index) for index in wanted])
    return unfolded.reshape(problem.shape(tensor, new))
