"""A convolution in linalg. The three directions are one contraction, with a different tensor as its result."""

from iree.compiler import ir
from iree.compiler.dialects import func

from ckiree.dialects import tensors
from ckiree.dialects.tensors import Tensor
from ckiree.dialects.tile import Tile
from ckiree.ops import arithmetic
from ckiree.ops.conv.problem import ARGUMENTS, RESULTS, Conv
from ckiree.ops.signature import Slot, begin_function, old_output


def build(problem: Conv, tile: Tile | None) -> None:
    sizes, result_tensor = problem.sizes(), RESULTS[problem.direction]
    result = Slot("out", problem.outputs()[0])
    slots = {name: Slot(name, array) for name, array in problem.inputs().items()}
    block, arguments = begin_function([*slots.values(), *old_output(problem, result)], [result])

    result_groups = result.stored(problem.axes(result_tensor))

    def grouped(slot: Slot, tensor: str) -> Tensor:
        return tensors.expand(arguments[slot.name], slot.stored(problem.axes(tensor)), sizes)

    with ir.InsertionPoint(block):
        operands = [grouped(slots[name], tensor) for tensor, name in ARGUMENTS[problem.direction].items()]
        sums = convolve(problem, tile, operands, [name for group in result_groups for name in group], sizes)

        bias = None
        if problem.bias:
            groups = [problem.bias_axes] if len(problem.bias.shape) == 1 else [(name,) for name in problem.bias_axes]
            bias = tensors.expand(arguments["bias"], slots["bias"].stored(groups), sizes)
        values = arithmetic.activate(problem, arithmetic.scale(problem, sums, bias=bias))
        values = arithmetic.finish(problem, values, grouped(result, result_tensor) if problem.beta else None)
        func.ReturnOp([tensors.collapse(values, result_groups, result.type)])


def convolve(problem: Conv, tile: Tile | None, operands: list[Tensor], names: list[str], sizes: dict) -> Tensor:
    """The bare sums, with the axes `names`."""
    axes = range(problem.rank)
    padding = {f"i{axis}": problem.padding[axis] for axis in axes}
    windows = {f"i{axis}": {f"o{axis}": problem.stride[axis], f"f{axis}": problem.dilation[axis]} for axis in axes}
    loops = ["g", "n", "k", "c", *(f"{letter}{axis}" for letter in "of" for axis in axes)]
    operands = [tensors.pad(each, padding) for each in operands]
    padded = {name: sizes[name] + sum(padding.get(name, ())) for name in names}
    sums = arithmetic.contract(problem, tile, loops, operands, padded, windows=windows)
    return tensors.part(sums, **{name: (before, sizes[name]) for name, (before, _) in padding.items()})
