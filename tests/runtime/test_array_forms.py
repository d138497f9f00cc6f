"""Every operation on every mix of array forms, with results that overlap the inputs."""

import random

import numpy as np
import pytest

import ckiree as ck
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs
from ckiree.tools.problems import conv_problem, gemm_problem
from tests.lowering.drawing import EFFORT
from tests.runtime.test_arrays import WRITABLE, read_only

FORMS = WRITABLE | {"plain": np.copy, "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder())}
ARITHMETIC = dict(dtype="float32", bias=True, beta=2)
PROBLEMS = {
    "list": gemm_problem(mnk=[(5, 6, 7), (0, 4, 3), (3, 2, 0), (9, 9, 9)], scales="row", **ARITHMETIC),
    "aligned list": gemm_problem(mnk=[(8, 8, 8)] * 2, b_layout="row", dtype="float32"),
    "gather": gemm_problem(form="ragged_m", mnk=[(8, 8, 8)], groups=2, tokens=8, **ARITHMETIC),
    "conv": conv_problem(direction="fwd", groups=2, batch=1, k=2, c=2, filter=[3], input=[8], padding=1, **ARITHMETIC),
    "reduce": ck.Reduce(x=(8, 8), axis=0, dtype="float32"),
}


def each(function, given):
    return [function(array) for array in given] if isinstance(given, list) else function(given)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", PROBLEMS)
def test_any_mix_of_forms(name):
    problem, rng = PROBLEMS[name], random.Random(0)
    kernel = ck.compile(problem)

    def reformed(array):
        return FORMS[rng.choice([*FORMS, *["plain"] * 6])](array)

    def place_for(output):
        """New memory, or that of an input which is large enough."""
        size = np.prod(output.shape)
        arrays = [array for given in inputs for array in (given if isinstance(given, list) else [given])]
        hosts = [a for a in arrays if a.flags.carray and a.dtype == output.dtype and a.size >= size > 0]
        hosts = [a for a in hosts if not any(np.shares_memory(a, other) for other in outs)]
        if hosts and rng.random() < 0.5:
            return rng.choice(hosts).reshape(-1)[-size:].reshape(output.shape)
        return reformed(np.ones(output.shape, output.dtype))

    for seed in range(100 * (EFFORT or 1)):
        inputs, outs = [each(reformed, given) for given in sample_inputs(problem, seed, integers=True)], []
        each(lambda array: read_only(array) if seed % 2 else array, rng.choice(inputs))
        for output in problem.outputs() if problem.beta or seed % 3 else []:
            outs.append(place_for(output))
        out = outs or None if kernel.takes_lists else next(iter(outs), None)
        *before, old = (each(lambda a: a if a is None else a.astype(a.dtype.name), given) for given in [*inputs, out])
        result = each(lambda array: array.astype(array.dtype.name), kernel(*inputs, out=out))
        check(problem, result, *before, out=old)
