"""A convolution in linalg. The three directions are one contraction, with a different tensor as its result."""

from iree.compiler import ir
from iree.compiler.dialects import arith, func

from ckiree.dialects import tensors
from ckiree.dialects.tensors import Size, Tensor, added, divided
from ckiree.dialects.tile import Tile
from ckiree.ops import arithmetic
from ckiree.ops.conv.problem import ARGUMENTS, RESULTS, Conv
from ckiree.ops.signature import Slot, begin_function, scalar_slots


def build(problem: Conv, tile: Tile | None) -> None:
    result_tensor, result = RESULTS[problem.direction], Slot("out", problem.outputs()[0])
    arrays = problem.inputs() | ({"out": result.array} if problem.beta or problem.sized_by == "out" else {})
    slots = {
        name: Slot(name, each, problem.size_class if name == problem.sized_by else None)
        for name, each in arrays.items()
    }
    block, arguments = begin_function([*slots.values(), *scalar_slots(problem)], [result])

    result_groups = result.stored(problem.axes(result_tensor))

    def grouped(slot: Slot, tensor: str) -> Tensor:
        return tensors.expand(arguments[slot.name], slot.stored(problem.axes(tensor)), sizes)

    with ir.InsertionPoint(block):
        sizes = _sizes(problem, slots[problem.sized_by], arguments[problem.sized_by])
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
    padded = {name: added(sizes[name], sum(padding.get(name, ()))) for name in names}
    most_pixels = problem.size_class and problem.size_class.most
    sums = arithmetic.contract(problem, tile, loops, operands, padded, windows=windows, most_pixels=most_pixels)
    return tensors.part(sums, **{name: (before, sizes[name]) for name, (before, _) in padding.items()})


def _sizes(problem: Conv, slot: Slot, argument: ir.Value) -> dict[str, Size]:
    """The extent of every index. Those of run time follow from the shape of one argument."""
    names = [axis[-1] for axis in slot.stored(problem.axes("y" if slot.name == "dy" else "x"))]
    given = tensors.named(argument, names).axes
    sizes = {name: given.get(name) if size is None else size for name, size in problem.sizes().items()}
    extras = problem.output_padding or [0] * problem.rank
    for axis, (loss, stride, extra) in enumerate(zip(problem.losses, problem.stride, extras)):
        if sizes[f"i{axis}"] is None:
            sizes[f"i{axis}"] = added(arith.muli(sizes[f"o{axis}"], tensors.index(stride)), loss + extra)
        elif sizes[f"o{axis}"] is None:
            sizes[f"o{axis}"] = divided(added(sizes[f"i{axis}"], -loss), stride)
    return sizes
