"""Says in arrays what the nodes of one of Inductor's graphs compute. What it does not know is outside."""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node

from ckiree.dialects.dtypes import BF16, BOOL, BY_NAME, F16, F32, F64, I8, I64, DType
from ckiree.dialects.tensors import cast
from ckiree.dialects.values import Value, constant
from ckiree.lowering.spec.expressions import Poly, digits
from ckiree.ops.conv.problem import Conv
from ckiree.ops.reduce.moments import variance
from ckiree.torch.backend import pointwise, windows
from ckiree.torch.backend.arrays import (
    SMALL,
    ZERO,
    Array,
    Convolved,
    Map,
    Shape,
    Sum,
    View,
    is_widening,
    own_indices,
    working_type,
)
from ckiree.torch.backend.convolutions import FORWARDS, Routed
from ckiree.torch.backend.inductor import is_static
from ckiree.torch.conv_problems import GRADIENTS, OUTPUT, per_axis

_TYPES = {getattr(torch, each.name): each for each in (BOOL, I8, I64, F16, BF16, F32, F64)}
_RESHAPES = ("view", "reshape", "_unsafe_view", "squeeze", "unsqueeze", "alias")


class Foreign(Exception):
    """The node stays with Inductor."""


class Translation:
    """`convolutions` are those that we may take. No array stands for a node that is `refused`."""

    def __init__(self, graph: Graph, convolutions: dict[Node, Routed], refused: Collection[Node]) -> None:
        self.arrays: list[Array] = []
        self.views: dict[Node, View] = {}
        self.foreign: list[Node] = []
        self._convolutions, self._tuples = convolutions, dict[Node, Sequence[View | None]]()
        self._device = next(iter(convolutions.values())).layer.device
        for self._position, node in enumerate(graph.nodes):
            try:
                if node.op != "call_function" or node in refused:
                    raise Foreign
                self._translate(node)
            except Foreign:
                self.foreign.append(node)
                if self._is_usable(tensor := node.meta.get("val")):
                    self.views[node] = self._add(Array, tuple(tensor.shape), _TYPES[tensor.dtype], node=node)

    def _is_usable(self, tensor: Any) -> bool:
        if not is_static(tensor) or tensor.device != self._device or tensor.layout != torch.strided:
            return False
        return tensor.numel() > 0 and tensor.dtype in _TYPES and not tensor.is_neg()

    def _add(self, kind: type[Array], shape: Shape, dtype: DType, *reads: View, **fields: Any) -> View:
        self.arrays.append(kind(shape=shape, dtype=dtype, position=self._position, reads=reads, **fields))
        return self.arrays[-1].view

    def _map(self, function: Callable[..., Any] | None, dtype: DType, *reads: View, **fields: Any) -> View:
        return self._add(Map, reads[0].shape, dtype, *reads, function=function, **fields)

    def _translate(self, node: Node) -> None:
        if node.target is operator.getitem:
            found = self._tuples[node.args[0]][node.args[1]] if node.args[0] in self._tuples else None
        elif getattr(node.target, "namespace", "") not in ("aten", "prims") and node not in self._convolutions:
            raise Foreign
        elif node.target is torch.ops.aten.max_pool2d_with_indices_backward.default:
            found = self._max_pool_gradient(node)
        else:
            results = node.meta.get("val")
            results = results if isinstance(results, tuple | list) else [results]
            if not all(each in self.views for each in node.all_input_nodes):
                raise Foreign
            if not all(each is None or self._is_usable(each) for each in results):
                raise Foreign
            found = self._operator(node, node.target.overloadpacket.__name__)
        if found is None:
            raise Foreign
        if not isinstance(found, View):
            self._tuples[node] = found
            return
        self.views[node] = found
        found.array.node = found.array.node or node

    def _operator(self, node: Node, name: str) -> Any:
        arguments: list[Any] = [self.views[each] if isinstance(each, Node) else each for each in node.args]
        if node in self._convolutions:
            return self._convolution(self._convolutions[node], node.target in FORWARDS, *arguments)
        if name == "var_mean":
            return self._variance_and_mean(*arguments, **node.kwargs)
        if not isinstance(result := node.meta.get("val"), torch.Tensor):
            raise Foreign
        shape, dtype = tuple(result.shape), _TYPES[result.dtype]
        if name in _RESHAPES and dtype == arguments[0].array.dtype:
            return self._reshaped(arguments[0], shape)
        match name, arguments:
            case "expand", [x, *_]:
                return x.broadcast(shape)
            case "slice", [x, *window] if node.target.namespace == "aten":
                return self._sliced(x, shape, *window)
            case "permute", [x, axes]:
                places = dict(zip((each % len(shape) for each in axes), own_indices(shape)))
                return x.at(tuple(places[each] for each in range(len(shape))), shape)
            case ("clone", [x]) | ("convert_element_type", [x, _]):
                return self._converted(x, dtype)
            case ("full", [_, int() | float() as number]) | ("scalar_tensor", [int() | float() as number]):
                return self._add(Map, shape, dtype, function=lambda: _number(number, dtype))
            case (("sum" | "mean"), [x, *options]) if dtype.is_float and x.array.dtype.is_float:
                axes = _axes(x, options[0] if options else node.kwargs.get("dim"))
                total = self._sum(x, axes, shape, working_type(dtype))
                scale = total.array.volume / math.prod(x.shape) if name == "mean" else 1
                return self._map(lambda each: each * scale, dtype, total) if scale != 1 else self._as(total, dtype)
        return None if node.kwargs else self._elementwise(node, name, arguments, shape, dtype)

    def _reshaped(self, x: View, shape: Shape) -> View:
        if [size for size in x.shape if size > 1] == [size for size in shape if size > 1]:
            moving = (index for index in own_indices(shape) if index != ZERO)
            return x.at(tuple(next(moving) if size > 1 else ZERO for size in x.shape), shape)
        if math.prod(shape) > SMALL:
            raise Foreign
        flat = Poly()
        for index, size in zip(own_indices(shape), shape):
            flat = flat * size + index
        at = tuple(digits(flat, {str(number): size for number, size in enumerate(x.shape)}).values())
        return self._map(None, x.array.dtype, x.at(at, shape), is_costly=True)

    def _sliced(self, x: View, shape: Shape, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> View:
        at = list(own_indices(shape))
        at[axis] = at[axis] * step + range(x.shape[axis])[start:end][0]
        return x if shape == x.shape else self._map(None, x.array.dtype, x.at(tuple(at), shape))

    def _max_pool_gradient(self, node: Node) -> View:
        """Inductor keeps each maximum's place in its window, and would work out its place in the image from that."""
        dy, _, window, strides, padding, dilation, _, places = node.args
        if "_low_memory_max_pool_offsets_to_indices" not in str(places.target) or set(dilation) != {1}:
            raise Foreign
        if not (self._is_usable(node.meta["val"]) and dy in self.views and places.args[0] in self.views):
            raise Foreign
        shape, window = (
            tuple(node.meta["val"].shape),
            [per_axis(each, "", 2) for each in (window, strides or window, padding)],
        )
        source, dtype = self.views[dy], self.views[dy].array.dtype
        if dtype == F32 and is_widening(source.array) and source.array.operands[0].dtype.is_float:
            source = source.array.reads[0].at(source.indices, source.shape)  # It is stored, so the narrower the better.
        if not (fields := windows.max_pool_gradient(source, self.views[places.args[0]], shape, *window)):
            raise Foreign
        return self._add(Map, shape, dtype, *fields.pop("reads"), **fields)

    def _converted(self, x: View, dtype: DType) -> View:
        if x.array.dtype != dtype and not (dtype.is_float and (x.array.dtype.is_float or x.array.dtype == BOOL)):
            raise Foreign
        return self._map(None, dtype, x)

    def _as(self, x: View, dtype: DType) -> View:
        return x if x.array.dtype == dtype else self._map(None, dtype, x)

    def _elementwise(self, node: Node, name: str, arguments: list[Any], shape: Shape, dtype: DType) -> View | None:
        tensors = [each for each in arguments if isinstance(each, View)]
        if not all(isinstance(each, View | int | float) for each in arguments) or not tensors:
            return None
        function, types = (pointwise.CHEAP | pointwise.COSTLY).get(name), [working_type(dtype)] * len(arguments)
        if name == "erf" and _is_in_a_narrow_gelu(node, tensors[0].array):
            function = pointwise.rough_erf
        if name == "div" and not isinstance(divisor := arguments[1], View) and 1e-30 < abs(divisor) < 1e30:
            name, function, arguments = "mul", operator.mul, [arguments[0], 1 / divisor]  # As PyTorch's kernels do.
        if name in pointwise.LOGIC and all(each.array.dtype == BOOL for each in tensors) and dtype == BOOL:
            function = pointwise.LOGIC[name]
        elif not all(each.array.dtype.is_float for each in tensors[name == "where" :]):
            is_counter = name == "add" and not shape and dtype == I64 and all(t.array.dtype == I64 for t in tensors)
            function = function if is_counter else None
        elif name == "where" and len(arguments) == 3:
            function, types[0] = pointwise.WHERE, BOOL
        elif name in pointwise.COMPARISONS:
            compared = torch.result_type(*(each.meta["val"] if isinstance(each, Node) else each for each in node.args))
            function, types = pointwise.COMPARISONS[name], [_TYPES[compared]] * 2
        is_wide_special = dtype == F64 and name in ("exp", "sigmoid")  # Not every target has these.
        if function is None or is_wide_special or len(arguments) > 2 + (name == "where"):
            return None
        for product, other in itertools.permutations(tensors) if len(tensors) == 2 and types[0] == F32 else ():
            if (factors := _scaled_image(product, shape)) and function is operator.add:
                return self._map(
                    _typed(pointwise.multiply_add, [None] * 3, [F32] * 3), dtype, *factors, other.broadcast(shape)
                )
            if (
                factors
                and function is operator.mul
                and (scale := self._joint_scale(factors[1], other.broadcast(shape)))
            ):
                return self._map(_typed(function, [None] * 2, types), dtype, factors[0], scale)
        numbers = [None if isinstance(each, View) else each for each in arguments]
        reads = [each.broadcast(shape) for each in tensors]
        return self._map(_typed(function, numbers, types), dtype, *reads, is_costly=name in pointwise.COSTLY)

    def _joint_scale(self, first: View, second: View) -> View | None:
        """a * b, for (x * a) * b, if both are factors for the same channels."""
        names = [frozenset().union(*(index.names for index in each.indices)) for each in (first, second)]
        is_alike = names[0] == names[1] and first.array.dtype == second.array.dtype == F32
        return self._map(operator.mul, F32, first, second) if is_alike else None

    def _sum(self, x: View, axes: Collection[int], shape: Shape, dtype: DType, **fields: Any) -> View:
        kept = [ZERO if number in axes else index for number, index in enumerate(own_indices(x.shape))]
        if len(shape) < len(kept):
            kept = [index for number, index in enumerate(kept) if number not in axes]
        if math.prod(shape) == math.prod(x.shape):
            return self._map(None, dtype, self._reshaped(x, shape))
        return self._add(Sum, shape, dtype, x, kept=tuple(kept), **fields)

    def _variance_and_mean(self, x: View, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        """From sums in float64, which lose nothing to a large mean. The squares of narrower floats are exact."""
        axes, source, dtype = _axes(x, dim), x.array, x.array.dtype
        count, lost = math.prod(x.shape[each] for each in axes), 1 if correction is None else correction
        if dtype == F64 or count <= lost:
            raise Foreign
        while isinstance(source, Map) and not source.function:
            source = source.operands[0]
        is_short = source.dtype == BF16 and not isinstance(source, Map)
        shape = tuple(1 if n in axes else size for n, size in enumerate(x.shape) if keepdim or n not in axes)
        wide = self._map(None, F64, x)
        total, squares = (
            self._sum(each, axes, shape, F64, has_short_runs=is_short)
            for each in (wide, self._map(operator.mul, F64, wide, wide))
        )

        def corrected(total: Value, squares: Value) -> Value:
            return variance(total, squares, float(count)) * (count / (count - lost))

        return self._map(corrected, dtype, total, squares), self._map(lambda each: each * (1 / count), dtype, total)

    def _convolution(self, routed: Routed, is_forward: bool, *arguments: Any) -> Any:
        layer, dtype = routed.layer, BY_NAME[str(routed.layer.dtype).removeprefix("torch.")]

        def wholes(*operands: View) -> list[View]:
            return [each if each.is_whole else self._map(None, dtype, each) for each in operands]

        def convolved(result: str, shape: Shape, *operands: View, **fields: Any) -> View | None:
            if not isinstance(problem := routed.problems.get(result), Conv):
                return None
            return self._add(Convolved, shape, dtype, *wholes(*operands), problem=problem, **fields)

        if is_forward:
            return convolved(OUTPUT, layer.y, *arguments[:2])
        dy, x, w = arguments[:3]
        to_weights = convolved(GRADIENTS[1], layer.w, *((dy, x) if layer.output_size else (x, dy)))
        if GRADIENTS[0] in routed.problems and (dense := routed.without_skipped_pixels()):
            compact = self._add(Convolved, dense.x, dtype, *wholes(dy, w), problem=dense.problem(GRADIENTS[0]))
            fields = windows.spread(compact, layer.x, layer.window.stride)
            return self._add(Map, layer.x, dtype, *fields.pop("reads"), **fields), to_weights, None
        paired = to_weights.array if to_weights and not layer.output_size else None
        return convolved(GRADIENTS[0], layer.x, dy, w, weights_gradient=paired), to_weights, None


def _scaled_image(product: View, shape: Shape) -> tuple[View, ...] | None:
    """The factors, if it is a tensor of this shape times a smaller one, in float32."""
    inner = product.array
    if not (inner.node and inner.node.target is torch.ops.aten.mul.Tensor and len(inner.reads) == 2):
        return None
    is_scaled = inner.reads[0].is_whole and inner.reads[1].array.volume < inner.volume
    return inner.reads if is_scaled and product == inner.view and (inner.shape, inner.dtype) == (shape, F32) else None


def _is_in_a_narrow_gelu(erf: Node, operand: Array) -> bool:
    """Whether it is only added to 1, and is that of a 16-bit number."""
    while isinstance(operand, Map) and operand.dtype == F32 and len(operand.operands) == 1:
        operand = operand.operands[0]
    is_added = all(each.target is torch.ops.aten.add.Tensor and each.args == (erf, 1) for each in erf.users)
    return is_added and operand.dtype in (F16, BF16) and erf.meta["val"].dtype == torch.float32


def _axes(x: View, dim: Sequence[int] | None) -> set[int]:
    return {each % max(len(x.shape), 1) for each in dim or range(len(x.shape))}


def _number(number: float, dtype: DType) -> Value:
    """Rounded to the type, and then in its working type."""
    with np.errstate(over="ignore"):
        rounded = float(np.array(number, np.float64).astype(dtype.name)) if dtype.is_float else number
    return constant(rounded, working_type(dtype))


def _typed(function: Callable[..., Value], numbers: Sequence[float | None], types: Sequence[DType]) -> Any:
    """The function of its tensors' elements alone, which stand where `numbers` has None."""

    def apply(*elements: Value) -> Value:
        given = iter(elements)
        return function(
            *(
                Value(cast(next(given).ir, working_type(dtype)), working_type(dtype))
                if number is None
                else _number(number, dtype)
                for number, dtype in zip(numbers, types)
            )
        )

    return apply
