"""A unit as a linalg module. Its tensors have their axes in the order of memory, and none of size 1."""

from collections.abc import Callable, Sequence
from typing import Any

from iree.compiler import ir
from iree.compiler.dialects import arith, func, linalg, tensor

from ckiree.dialects import tensors
from ckiree.dialects.attributes import new_context
from ckiree.dialects.dtypes import BOOL, I32, DType
from ckiree.dialects.tensors import Tensor, cast
from ckiree.dialects.values import Value, constant, select
from ckiree.lowering.spec.expressions import Digit, Name, Node, Poly
from ckiree.ops.conv.linalg import convolve
from ckiree.ops.conv.problem import ARGUMENTS, RESULTS
from ckiree.ops.problem import ArrayType
from ckiree.ops.signature import Slot, begin_function
from ckiree.torch.backend.arrays import Array, Convolved, Indices, Map, Sum, View, composed, working_type
from ckiree.torch.backend.units import Unit, leaves

Element = Callable[[View | Poly], Value]


def module_of(unit: Unit, in_memory: set[Array]) -> str:
    """Units that do the same work have the same text."""
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        module.operation.attributes["ck.all_launches"] = ir.UnitAttr.get()
        with ir.InsertionPoint(module.body):
            block, arguments = begin_function(_slots("x", unit.inputs), _slots("y", unit.outputs))
        with ir.InsertionPoint(block):
            writer = _Writer(dict(zip(unit.inputs, arguments.values())), in_memory, unit.sums)
            func.ReturnOp([writer.tensor(each) for each in unit.outputs])
        return module.operation.get_asm(assume_verified=True)


def _slots(letter: str, arrays: Sequence[Array]) -> list[Slot]:
    return [
        Slot(f"{letter}{number}", ArrayType(_stored_shape(each), each.dtype.name, tuple(range(len(each.order)))))
        for number, each in enumerate(arrays)
    ]


def _stored_shape(array: Array) -> tuple[int, ...]:
    return tuple(array.shape[each] for each in array.order)


class _Writer:
    def __init__(self, inputs: dict[Array, ir.Value], in_memory: set[Array], sums: list[Sum]) -> None:
        self._tensors, self._in_memory, self._sums = inputs, in_memory, sums

    def tensor(self, array: Array) -> ir.Value:
        if array not in self._tensors:
            match array:
                case Convolved():
                    self._tensors[array] = self._convolved(array)
                case Sum():
                    self._tensors |= zip(self._sums, self._summed())
                case Map():
                    self._tensors[array] = self._mapped(array)
        return self._tensors[array]

    def _mapped(self, array: Map) -> ir.Value:
        result = tensors.empty({f"d{each}": array.shape[each] for each in array.order}, array.dtype)

        def body(element: Element, _: Any) -> list[ir.Value]:
            return [cast(_computed(array, array.view.indices, element).ir, array.dtype)]

        return self._generic(list(result.axes), [array], [result], body)[0]

    def _summed(self) -> list[ir.Value]:
        shape, found = self._sums[0].reads[0].shape, [leaves(each, self._in_memory) for each in self._sums]
        images = [leaf for each in found for leaf in each if leaf.is_image]
        order = images[0].axes(images[0].array.order) if images else self._sums[0].reads[0].moving_axes
        zeros = [
            tensors.filled({total.kept[each].name: total.shape[each] for each in total.order}, total.dtype, 0)
            for total in self._sums
        ]

        def body(element: Element, *so_far: ir.Value) -> list[ir.Value]:
            terms = (cast(element(total.reads[0]).ir, total.dtype) for total in self._sums)
            return list(map(arith.addf, so_far, terms))

        attributes = {"ck.reduction": 1, "ck.precision": "f32_runs" if self._sums[0].has_short_runs else None}
        loops = {f"d{each}": shape[each] for each in order}
        return self._generic(
            list(loops), self._sums, zeros, body, attributes, None if any(leaf.is_whole for leaf in images) else loops
        )

    def _generic(
        self,
        loops: list[str],
        arrays: Sequence[Array],
        outputs: list[Tensor],
        body: Callable[..., list[ir.Value]],
        attributes: dict[str, Any] | None = None,
        sizes: dict[str, int] | None = None,
    ) -> list[ir.Value]:
        """`body` takes a function that computes any read's element, and the outputs' elements."""
        read = list(dict.fromkeys(leaf for array in arrays for leaf in leaves(array, self._in_memory)))
        given = {leaf.array: self.tensor(leaf.array) for leaf in read}
        plain = [leaf for leaf in read if leaf.is_plain]
        inputs = [
            Tensor(given[leaf.array], {leaf.indices[each].name: leaf.array.shape[each] for each in leaf.array.order})
            for leaf in plain
        ]
        inputs += [tensors.empty(sizes, outputs[0].dtype)] if sizes else []

        def block(*arguments: ir.Value) -> list[ir.Value]:
            known = {leaf[:2]: _widened(each, leaf.array.dtype) for leaf, each in zip(plain, arguments)}

            def element(view: View | Poly) -> Value:
                if isinstance(view, Poly):
                    return Value(arith.index_cast(ir.Type.parse(I32.mlir), _index(view, loops)), I32)
                array, indices = key = view[:2]
                if key not in known and array in self._in_memory:
                    at = [_index(indices[each], loops) for each in array.order]
                    known[key] = _widened(tensor.extract(given[array], at), array.dtype)
                elif key not in known:
                    known[key] = _computed(array, indices, element)
                return known[key]

            return body(element, *arguments[len(inputs) :])

        return [each.ir for each in tensors.generic(loops, inputs, outputs, block, attributes=attributes)]

    def _convolved(self, array: Convolved) -> ir.Value:
        """Its sums are rounded to their type at once, as PyTorch's are."""
        problem, sizes = array.problem, array.problem.sizes()
        operands = []
        for name, read in zip(ARGUMENTS[problem.direction], array.reads):
            groups = _groups(problem.axes(name), read)
            source, axes = self.tensor(read.array), {name: sizes[name] for group in groups for name in group}
            is_split = bool(read.array.order)
            operands.append(tensors.expand(source, groups, sizes) if is_split else _unit_axes(source, axes))
        groups = _groups(problem.axes(RESULTS[problem.direction]), array.view)
        sums = convolve(problem, None, operands, [name for group in groups for name in group], sizes)
        rounded = tensors.elementwise(sums.axes, array.dtype, [sums], lambda each: cast(each, array.dtype))
        type_ = tensors.tensor_type(_stored_shape(array), array.dtype)
        return tensors.collapse(rounded, groups if array.order else [], type_)


def _groups(names: Sequence[tuple[str, ...]], view: View) -> list[list[str]]:
    """The problem's indices in each axis of the view's tensor. Those of size 1 join a neighbour."""
    axes = view.axes(view.array.order)
    groups = [list(names[each]) for each in axes] or [[]]
    for number in reversed([number for number, size in enumerate(view.shape) if size == 1]):
        # The batch stays outermost, and other axes stay before the channels.
        groups[0 if number == 0 else -1][:0] = names[number]
    return groups


def _unit_axes(scalar: ir.Value, axes: dict[str, int]) -> Tensor:
    source = Tensor(scalar, {})
    return tensors.elementwise(axes, source.dtype, [source], lambda each: each)


def _widened(element: ir.Value, dtype: DType) -> Value:
    return Value(cast(element, working_type(dtype)), working_type(dtype))


def _computed(array: Array, indices: Indices, element: Element) -> Value:
    assert isinstance(array, Map)
    operands = [element(View(read.array, composed(read.indices, indices), ())) for read in array.reads]
    operands += map(element, composed(array.places, indices))
    value, dtype = array.function(*operands) if array.function else operands[0], working_type(array.dtype)
    if value.dtype == BOOL != dtype:
        return select(value, constant(1, dtype), 0)
    return Value(cast(value.ir, dtype), dtype)


def _index(item: Node, loops: list[str]) -> ir.Value:
    match item:
        case Name():
            return linalg.IndexOp(loops.index(item.text)).result
        case Digit():
            quotient = arith.divui(_index(item.index, loops), _index(item.unit, loops))
            return arith.remui(quotient, _index(item.size, loops)) if item.size.terms else quotient
    assert isinstance(item, Poly)
    total = tensors.index(0)
    for factors, scale in item.terms:
        term = tensors.index(scale)
        for factor in factors:
            term = arith.muli(term, _index(factor, loops))
        total = arith.addi(total, term)
    return total
