"""Random inputs for a problem."""

from typing import Any

import numpy as np

from ckiree.ops.experts.problem import Experts
from ckiree.ops.gemm.problem import GroupedGemm
from ckiree.ops.problem import ArrayType, Problem
from ckiree.ops.reduce.problem import Reduce

SMALL_EXPONENTS = 122, 127  # Scales from 1 / 32 to 1.


def sample_inputs(problem: Problem, seed: int = 0, *, integers: bool = False) -> list[Any]:
    """NumPy arrays for `problem.inputs()`, each in its type's memory order.

    Floats are uniform in [-1, 1]. With `integers` they are whole numbers in [-2, 2], whose sums are exact.
    """
    random = np.random.default_rng(seed)

    def sample(name: str, array: ArrayType) -> np.ndarray:
        if isinstance(problem, GroupedGemm) and name == "offsets":
            m, _, k = problem.shapes[0]
            sizes = group_sizes(m if problem.form == "ragged_m" else k, problem.groups, random)
            return np.cumsum(sizes).astype(array.dtype)
        if isinstance(problem, GroupedGemm) and name == "gather":
            return random.integers(max(1, problem.a.shape[0]), size=array.shape).astype(array.dtype)
        if isinstance(problem, Experts) and name == "index":
            return top_choices(array.shape[0], problem.experts, problem.top, random).astype(array.dtype)
        if array.dtype == "uint8" and isinstance(problem, GroupedGemm | Experts):
            least, most = SMALL_EXPONENTS if "scale" in name else (0, 255)
            data = random.integers(least, most, [array.shape[axis] for axis in array.order], np.uint8, endpoint=True)
            return data.transpose(np.argsort(array.order))
        values = sample_array(array, random, integers=integers)
        if isinstance(problem, Reduce) and problem.op == "prod" and array.element.is_float:
            # Factors near 1 keep a long product in range.
            spread = 0 if integers else 1 / max(2, problem.length) ** 0.5
            values[...] = np.copysign(1 + spread * random.uniform(-1, 1, array.shape), values.astype(np.float32))
        return values

    return [
        [sample(name, each) for each in given] if isinstance(given, tuple) else sample(name, given)
        for name, given in problem.inputs().items()
    ]


def sample_out(problem: Problem, seed: int = 0, *, integers: bool = False) -> Any:
    """Old values for `out=`, or None if beta is 0."""
    if not problem.beta:
        return None
    random = np.random.default_rng([seed, 1])
    arrays = [sample_array(output, random, integers=integers) for output in problem.outputs()]
    return arrays if isinstance(problem, GroupedGemm) and problem.form == "list" else arrays[0]


def sample_array(array: ArrayType, random: np.random.Generator, *, integers: bool = False) -> np.ndarray:
    shape = [array.shape[axis] for axis in array.order]
    if integers or not array.element.is_float:
        largest = 2 if integers else 100
        values: Any = random.integers(-largest, largest + 1, shape, dtype=np.int8)
    else:
        values = random.random(shape, dtype=np.float64 if array.element.bits == 64 else np.float32) * 2 - 1
    return np.asarray(values).astype(array.dtype).transpose(np.argsort(array.order))


def top_choices(tokens: int, experts: int, top: int, random: np.random.Generator) -> np.ndarray:
    """[tokens, top]: the experts with the greatest of random logits. They repeat only if there are too few."""
    return np.argsort(random.random((tokens, max(experts, top)), np.float32))[:, :top] % experts


def group_sizes(rows: int, groups: int, random: np.random.Generator) -> np.ndarray:
    """Uneven sizes that add up to `rows`, as a mixture of experts' router gives."""
    return random.multinomial(rows, random.dirichlet(np.full(groups, 4.0)))
