"""Which results `enable` and `convert` leave to PyTorch's kernels, and why.

Nothing here is timed or remembered, so a result's bits depend only on its problem, its device and PyTorch's settings.
A route serves a whole class of sizes, so any other use of a size here must also be part of `Layer.kind`.
"""

from collections.abc import Sequence

from ckiree.errors import CkireeError
from ckiree.lowering.targets import find_target
from ckiree.ops.conv.problem import Conv
from ckiree.ops.problem import Problem
from ckiree.runtime.spaces import HOST, Space
from ckiree.torch.conv_problems import GRADIENTS, Layer, output_size
from ckiree.torch.operators import FLOATS
from ckiree.torch.precision import FEW_FLOPS

_STEM_CHANNELS = 4
_WIDE_CHANNELS = 64  # A group with so many is as a dense layer.
_LINE_CHANNELS = 32  # Of float32, which TMA loads from a window at once.
_WINOGRAD_CHANNELS = 256


def why_slower(problem: Conv, space: Space, is_brief: bool = False) -> str | None:
    """The kinds of problem on which our kernels lose, as found on an H100. Narrow this as they improve."""
    if space is HOST or problem.flops <= FEW_FLOPS:
        return None
    sizes, is_hopper = problem.sizes(), find_target(space.target()).has_wgmma
    width, is_grouped = min(sizes["c"], sizes["k"]), sizes["g"] > 1
    if not is_grouped and sizes["c"] <= _STEM_CHANNELS and problem.dtype != "float64":
        return None
    is_narrow = is_grouped and width < _WIDE_CHANNELS
    if problem.compute_dtype:
        is_ours = is_hopper and (is_brief or _wins_in_tf32(problem, width, is_narrow))
        return None if is_ours else "PyTorch's TF32 kernels are faster on such layers"
    if is_narrow:
        return None
    if problem.dtype == "float64":
        return "ckiree is slower on dense layers of float64"
    if not is_hopper:
        return "ckiree's dense layers keep up with PyTorch's only on Hopper"
    is_winograd = problem.filter_size == (3, 3) and max(problem.stride) == 1 and width >= _WINOGRAD_CHANNELS
    if problem.dtype == "float32" and is_winograd and problem.direction == "bwd_weight":
        return "ckiree is slower on wide 3 x 3 layers of float32"
    return None


def _wins_in_tf32(problem: Conv, width: int, is_narrow: bool) -> bool:
    is_pointwise, sums_pixels = set(problem.filter_size) == {1}, problem.direction == "bwd_weight"
    channels = problem.sizes()["k" if problem.direction == "bwd_data" else "c"]
    if is_narrow or is_pointwise or channels % _LINE_CHANNELS == 0:
        return True
    # In channels first, cuDNN too copies the images.
    return problem.out_order[-1] != 1 and (width <= _WIDE_CHANNELS if sums_pixels else problem.rank < 3)


def why_slower_compiled(layer: Layer) -> str | None:
    """For a converted model, whose compiled graph has our operator in place of aten's."""
    is_dense_2d = layer.window.groups == 1 and len(layer.x) == 4
    if is_dense_2d and layer.device.type == "cuda" and not layer.window.channels_last:
        return "Inductor turns only PyTorch's own operator channels last; enable() serves it"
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
            routes[result] = why_slower(problem, layer.space, layer.is_brief) or problem
        elif isinstance(others := routes.get(GRADIENTS[1]), str):  # PyTorch finds both of these in one call.
            routes[result] = others
    return routes


def _why_unfit(layer: Layer) -> str | None:
    if layer.dtype not in FLOATS:
        return f"ckiree has no convolution of {layer.dtype}"
    if min(*layer.x, *layer.w, *layer.output_size or ()) < 1:
        return "the input, the weight or the output is empty"
    if layer.output_size and tuple(output_size(layer.y, layer.w, layer.window)) != layer.x[2:]:
        return "its output padding holds whole strides that no input reaches"
    return None
