"""Calls the kernels of `ops.rows`."""

import functools

from ckiree.compilation import compile
from ckiree.ops.rows.problem import Rows
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.caller import Caller
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import Layout


def _kernel_for(op: str, arguments: Arguments) -> Kernel:
    x, *others = map(Layout.of, arguments.inputs.values())
    if op.startswith("swiglu"):
        problem = Rows(op=op, columns=x.shape[1] // 2, dtype=x.dtype)
    else:
        problem = Rows(op=op, columns=x.shape[1], dtype=x.dtype, index_dtype=others[0].dtype)
    return compile(problem, target=arguments.space().target())


gather = Caller(functools.partial(_kernel_for, "gather"), ("x", "index"))
sums = Caller(functools.partial(_kernel_for, "sum"), ("x", "index", "ends"))
swiglu = Caller(functools.partial(_kernel_for, "swiglu"), ["x"])
swiglu_gradient = Caller(functools.partial(_kernel_for, "swiglu_gradient"), ("x", "dy"))
