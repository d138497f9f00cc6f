"""What the tests of reductions share."""

import numpy as np
import pytest

import ckiree as ck
from ckiree.ops.reference import check
from ckiree.ops.samples import sample_inputs, sample_out
from ckiree.tools.emulators.kernels import emulated

EMULATED = ["sm_90a", "gfx942"]
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_emulator = pytest.mark.parametrize("target", EMULATED)
on_gpus = pytest.mark.parametrize("target", [*EMULATED, CUDA])
everywhere = pytest.mark.parametrize("target", ["cpu", *EMULATED, CUDA])


def build(problem, target, tile=None, *, lockstep=False):
    if target in ("cpu", "cuda"):
        return ck.compile(problem, tile, target)
    return emulated(problem, tile, target, lockstep=lockstep)


def run(kernel, problem, x, old=None):
    """The kernel's results, written over NaN, or over -1 for integers."""
    outs = [np.full(each.shape, np.nan if each.element.is_float else -1, each.dtype) for each in problem.outputs()]
    if old is not None:
        outs[0] = old.copy()
    return kernel(x, out=tuple(outs) if problem.return_indices else outs[0])


def verify(problem, target, tile=None, x=None, *, integers=False, lockstep=False):
    kernel = build(problem, target, tile, lockstep=lockstep)
    x = sample_inputs(problem, integers=integers)[0] if x is None else x
    old = sample_out(problem)
    check(problem, run(kernel, problem, x, old), x, out=old)
    return kernel


def result(x, target, **options):
    problem = ck.Reduce(x=x.shape, dtype=x.dtype, **options)
    return run(build(problem, target, lockstep=True), problem, x)
