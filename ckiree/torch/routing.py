"""Which results `enable` and `convert` leave to PyTorch's kernels, and why.

Nothing here is timed or remembered, so a result's bits depend only on its problem, its device and PyTorch's settings.
"""

from collections.abc import Sequence

from ckiree.errors import CkireeError
from ckiree.lowering.targets import find_target
from ckiree.ops.conv.problem import Conv
from ckiree.ops.problem import Problem
from ckiree.runtime.spaces import HOST, Space
from ckiree.torch.conv_problems import GRADIENTS, Layer
from ckiree.torch.operators import FLOATS


def why_slower(problem: Conv, space: Space) -> str | None:
    """The kinds of problem on which our kernels lose. Narrow this as they improve."""
    if space is HOST:
        return None
    if problem.compute_dtype == "tf32":
        return "tf32"
    return None


def route(layer: Layer, results: Sequence[str]) -> dict[str, Problem | str]:
    """For each result: our kernel's problem, or the reason for leaving it."""
    if reason := _why_unfit(layer):
        return dict.fromkeys(results, reason)
    routes: dict[str, Problem | str] = {}
    for result in results:
        try:
            find_target(layer.space.target())
            routes[result] = problem = layer.problem(result)
        except CkireeError as error:
            routes[result] = str(error)
            continue
        if isinstance(problem, Conv):
            routes[result] = why_slower(problem, layer.space) or problem
        elif isinstance(others := routes.get(GRADIENTS[1]), str):  # PyTorch finds both of these in one call.
            routes[result] = others
    return routes


def _why_unfit(layer: Layer) -> str | None:
    if layer.dtype not in FLOATS:
        return f"ckiree has no convolution of {layer.dtype}"
    if 0 in layer.x or 0 in layer.w:
        return "the input or the weight is empty"
    return None
