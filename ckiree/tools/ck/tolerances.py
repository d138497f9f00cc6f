"""CK's check_err, with the tolerances of its examples."""

import math
from typing import Any

import numpy as np

from ckiree.ops import Conv
from ckiree.ops.problem import Problem
from ckiree.ops.reference import reference, rounded
from ckiree.tools.running import Check


def within(rtol: float, atol: float | None) -> Check:
    """Without `atol`, it is `rtol` of the largest expected value. As in CK, what is not finite is always wrong."""

    @np.errstate(all="ignore")
    def check(problem: Problem, result: Any, *inputs: Any, out: Any = None) -> str | None:
        exact = reference(problem, *inputs, out=out)
        pairs = zip(result, exact, strict=True) if isinstance(exact, list) else [(result, exact)]
        for number, (array, values) in enumerate(pairs):
            got, expected = array.astype(np.float64), rounded(values, problem.out_dtype).astype(np.float64)
            allowed = (rtol * abs(expected).max() if atol is None else atol) + rtol * abs(expected)
            wrong = ~(np.isfinite(got) & np.isfinite(expected) & (abs(got - expected) <= allowed))
            if wrong.any():
                first = tuple(np.argwhere(wrong)[0].tolist())
                cause = f"is {got[first]}, not {expected[first]} +- {allowed[first]:.2g}"
                if not np.isfinite(expected[first]):
                    cause = f"overflows {problem.out_dtype}, which CK's check never accepts"
                return f"{wrong.sum()} of {wrong.size} elements of result {number} are wrong; {list(first)} {cause}"
        return None

    return check


FP16 = within(1e-3, 1e-3)


def by_summed_terms(problem: Conv) -> Check:
    """The backward weight example's check on the CPU. CK counts the terms of all groups together."""
    sizes = problem.sizes()
    terms = sizes["g"] * sizes["n"] * math.prod(problem.output_size)
    return within(max(2.0**-11, terms * 2.0**-24), None)
