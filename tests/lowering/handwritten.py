"""Checks a hand-written function against NumPy, and that it is lowered in the way that it should be."""

import re

import numpy as np
import pytest

from ckiree.compilation import compile, lowered
from ckiree.lowering.targets import find_target
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import CUDA, build


def module_test(*types, kernels=None, inputs=None):
    """Makes a test of `write(function, *arguments)`, which returns its results and a NumPy function for them.

    By default one kernel must do everything. Otherwise `kernels` names those of ours, and IREE does what is left.
    `inputs` holds arrays by position, in place of random ones.
    """

    def decorate(write):
        @pytest.mark.parametrize("target", ["cpu", "sm_90a", CUDA])
        def test(target):
            function = Function(*types)
            results, reference = write(function, *function.arguments)
            text = function.text(results)
            if target == "sm_90a" and kernels is not None:
                compile(text, target=target)  # The emulator cannot run IREE's own pipelines.
                return
            kernel = build(text, target, lockstep=True)
            if kernels is None:
                assert kernel.manifest.direct and not kernel.manifest.direct.launches[0].name.startswith("reduce")
            elif target == "cpu":
                found = re.findall(
                    r"executable.source private @([a-z]+)_\d+_0", lowered(text, None, find_target("cpu")).text
                )
                assert found == kernels
            compare(kernel, [(inputs or {}).get(n, sample(each, n)) for n, each in enumerate(types)], reference)

        return test

    return decorate


def compare(kernel, inputs, reference, manifest=None):
    expected = reference(*(each if each.dtype.kind in "ib" else each.astype(np.float64) for each in inputs))
    expected = expected if isinstance(expected, tuple) else (expected,)
    dtypes = [each.dtype for each in (manifest or kernel.manifest).outputs]
    outs = tuple(
        np.full(np.shape(each), np.nan if "float" in dtype else -99, dtype) for each, dtype in zip(expected, dtypes)
    )
    kernel(*inputs, out=outs if len(outs) > 1 else outs[0])
    for out, values in zip(outs, expected, strict=True):
        tolerance = 1e-14 if out.dtype == np.float64 else 1e-6
        np.testing.assert_allclose(out.astype(np.float64), np.asarray(values).astype(out.dtype), tolerance, tolerance)
