"""Rebuilds an ONNX graph node by node, with what can be known of its shapes and of the small tensors that hold them.

Exporters compute shapes with ops that ONNX's inference does not follow, and IREE never broadcasts an unknown size.
In such a tensor, a run-time size stands as a huge number, so that ONNX's own evaluator can move it about.
"""

import contextlib
import copy
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.reference
from onnx import helper, numpy_helper

from ckiree.errors import CompileError

Rewrite = Callable[
    ["Graph", Any], str | Sequence[str] | None
]  # Names what replaces a node's results, if anything does.

END = np.iinfo(np.int64).max  # Of a slice.
IREES_OPSET = 23
_DOMAINS = ("", "ai.onnx", "com.microsoft")
_WIDE_UNSIGNED = (onnx.TensorProto.UINT16, onnx.TensorProto.UINT32, onnx.TensorProto.UINT64)  # IREE would sign them.
_FIRST_SYMBOL, _MOST_SYMBOLS, _MOST_ELEMENTS = 0x5A5A << 44, 1 << 32, 64
_MOVERS = {"Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze", "Where"}
_ARITHMETIC = {"Add", "Mul", "Div"}  # Of sizes, they make sizes.
_OF_NUMBERS = {"Ceil", "ConstantOfShape", "Floor", "Greater", "Max", "Min", "Mod", "Neg", "Not", "ReduceProd", "Sub"}
_FOLDED = {"Cast", "Constant", "Equal", *_MOVERS, *_ARITHMETIC, *_OF_NUMBERS}


def is_symbol(size: Any) -> Any:
    return (size >= _FIRST_SYMBOL) & (size < _FIRST_SYMBOL + _MOST_SYMBOLS)


def attribute(node: Any, name: str, default: Any = None) -> Any:
    value = next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
    return value.decode() if isinstance(value, bytes) else value


def attributes(node: Any, **changes: Any) -> dict[str, Any]:
    """An attribute that is changed to None is left out of a new node."""
    return {each.name: helper.get_attribute_value(each) for each in node.attribute} | changes


def refuse(node: Any, ignored: Sequence[str]) -> None:
    """If IREE would ignore any part of the node."""
    if ignored:
        raise CompileError(f"IREE cannot import {node.name}: it lacks {', '.join(ignored)}")


def _newer_attributes(node: Any, opset: int) -> list[str]:
    """Those that the op has gained since IREE's importer was written, unless they are left to their defaults."""
    if opset <= IREES_OPSET or not onnx.defs.has(node.op_type, IREES_OPSET):
        return []
    old, new = (onnx.defs.get_schema(node.op_type, each).attributes for each in (IREES_OPSET, opset))
    gained = (each for each in node.attribute if each.name in new.keys() - old.keys())
    value = helper.get_attribute_value
    return [each.name for each in gained if value(each) != value(new[each.name].default_value)]


class Graph:
    """The model must have been through ONNX's shape inference."""

    def __init__(self, model: Any, rewrite: Rewrite) -> None:
        self._model, self._rewrite = model, rewrite
        self._opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}
        self._types: dict[str, Any] = {}
        self._values: dict[str, np.ndarray] = {}
        self._symbols: dict[str, int] = {}
        self._numbers, self._current = itertools.count(), ""  # The label of the model's node at hand.

    def rebuild(self, graph: Any) -> None:
        self._graph, self._nodes = graph, list[Any]()
        self._types = self._types | {each.name: each.type for each in (*graph.output, *graph.value_info, *graph.input)}
        given = {each.name for each in graph.input}
        self._values = {name: value for name, value in self._values.items() if name not in given}
        for each in graph.initializer:
            self._types[each.name] = helper.make_tensor_type_proto(each.data_type, each.dims)
            if math.prod(each.dims) <= _MOST_ELEMENTS:
                self._values[each.name] = numpy_helper.to_array(each)
        for node in graph.node:
            if not node.name.startswith("onnx."):  # IREE's errors will quote it.
                node.name = f"onnx.{node.op_type}" + f" {node.name!r}" * bool(node.name)
            self._current = node.name
            for body in (each.g for each in node.attribute if each.HasField("g")):
                copy.copy(self).rebuild(body)  # It sees what is known here, and keeps its own names to itself.
            self._add(node)
        whole = onnx.GraphProto(node=self._nodes)
        graph.ClearField("node")
        graph.node.extend(whole.node)
        made = {name for node in graph.node for name in node.output} - {each.name for each in graph.output}
        described = [helper.make_value_info(name, type_) for name, type_ in self._types.items() if name in made]
        graph.ClearField("value_info")
        graph.value_info.extend(described)
        for each in graph.output:
            each.CopyFrom(helper.make_value_info(each.name, self._types[each.name]))

    def shape(self, name: str) -> list[int] | None:
        type_ = self._types[name].tensor_type if name in self._types else None
        if type_ is None or not type_.HasField("shape"):
            return None
        for axis in type_.shape.dim:
            if not axis.HasField("dim_value") and not axis.dim_param:
                axis.dim_param = self._name()
        return [self._symbol(axis.dim_param) if axis.dim_param else axis.dim_value for axis in type_.shape.dim]

    def sizes(self, name: str) -> list[int]:
        """Of an operand of a node that is being rewritten, whose shape is known."""
        return self.shape(name) or []

    def size(self, name: str, axis: int) -> str:
        """As a tensor of one element."""
        return self.op("Gather", self.op("Shape", name), [axis])

    def dtype(self, name: str) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self._types[name].tensor_type.elem_type)

    def value(self, name: str) -> np.ndarray | None:
        """It may hold symbols."""
        return self._values.get(name)

    def constant(self, value: Any, dtype: Any = np.int64, name: str = "") -> str:
        tensor = numpy_helper.from_array(array := np.asarray(value, dtype), name := name or self._name())
        self._graph.initializer.append(tensor)
        self._types[name], self._values[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims), array
        return name

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """A new node, which is not rewritten. A list is a constant of integers, and a number has the first's type."""
        names = [
            each if isinstance(each, str) else self.constant(each, np.int64 if np.ndim(each) else self.dtype(inputs[0]))
            for each in inputs
        ]
        self._append(node := helper.make_node(kind, names, [self._name()], self._current, **attributes))
        return node.output[0]

    def like(self, node: Any, *inputs: str, rewritten: bool = False, without: Sequence[str] = ()) -> list[str]:
        """The same op on other inputs."""
        outputs = [name and self._name() for name in node.output]
        new = helper.make_node(
            node.op_type, inputs, outputs, self._current, **attributes(node, **dict.fromkeys(without))
        )
        (self._add if rewritten else self._append)(new)
        return outputs

    def cast(self, name: str, dtype: Any) -> str:
        is_same = self.dtype(name) == dtype
        return name if is_same else self.op("Cast", name, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def _name(self) -> str:
        return f"ck.{next(self._numbers)}"

    def _symbol(self, name: str = "") -> int:
        return self._symbols.setdefault(name or self._name(), _FIRST_SYMBOL + len(self._symbols))

    def _add(self, node: Any) -> None:
        refuse(node, [f"the domain {node.domain}"] * (node.domain not in _DOMAINS))
        types = {self._types[name].tensor_type.elem_type for name in (*node.input, *node.output) if name in self._types}
        refuse(node, [helper.tensor_dtype_to_np_dtype(each).name for each in _WIDE_UNSIGNED if each in types])
        if node.domain == "com.microsoft":
            self._nodes.append(node)
            return
        refuse(node, _newer_attributes(node, self._opsets[""]))
        is_typed = all(self.shape(name) is not None for name in node.input if name)
        if not self._types.keys() >= set(node.output):
            self._infer(node)
        if not (results := is_typed and self._rewrite(self, node)):
            self._append(node)
            return
        for result, output in zip([results] if isinstance(results, str) else results, node.output):
            if output:
                self._append(helper.make_node("Identity", [result], [output], node.name))

    def _append(self, node: Any) -> None:
        self._infer(node)
        if (value := self._evaluated(node)) is not None:
            self._values[node.output[0]] = value
            is_output = any(each.name == node.output[0] for each in self._graph.output)
            if not _has_symbols(value) and not is_output:
                self.constant(value, value.dtype, node.output[0])
                return
        self._nodes.append(node)

    def _infer(self, node: Any) -> None:
        inputs = [name for name in node.input if name]
        known = {name: self._values[name] for name in inputs if name in self._values}
        data = {name: numpy_helper.from_array(value) for name, value in known.items() if not _has_symbols(value)}
        if any(self.shape(name) is None for name in inputs):
            return
        if node.op_type in ("If", "Loop", "Scan"):
            return self._infer_from_bodies(node)
        with contextlib.suppress(
            onnx.shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError
        ):
            schema, types = onnx.defs.get_schema(node.op_type, self._opsets[""]), {n: self._types[n] for n in inputs}
            inferred = onnx.shape_inference.infer_node_outputs(
                schema, node, types, data, None, self._model.opset_import
            )
            for name, type_ in inferred.items():
                self._refine(name, type_)
        if (shape := self._shape_from_values(node)) is not None and node.output[0] in self._types:
            self._set_shape(node.output[0], shape)

    def _infer_from_bodies(self, node: Any) -> None:
        """A result has the sizes on which both branches agree, or which a loop's body keeps."""
        one, *others = (each.g for each in node.attribute if each.HasField("g"))
        if node.op_type == "Scan":
            states, steps = len(node.input) - attribute(node, "num_scan_inputs"), self.sizes(node.input[-1])[:1]
            for number, (name, part) in enumerate(zip(node.output, (each.type.tensor_type for each in one.output))):
                self._refine(name, helper.make_tensor_type_proto(part.elem_type, None))
                self._set_shape(name, steps * (number >= states) + [each.dim_value or None for each in part.shape.dim])
            return
        sides = (one.output, others[0].output) if others else (one.input[2:], one.output[1:])
        for name, *pair in zip(node.output, *sides):
            first, second = (each.type.tensor_type for each in pair)
            if first.HasField("shape") and second.HasField("shape") and len(first.shape.dim) == len(second.shape.dim):
                sizes = [a.dim_value or None if a == b else None for a, b in zip(first.shape.dim, second.shape.dim)]
                self._refine(name, helper.make_tensor_type_proto(second.elem_type, sizes))

    def _set_shape(self, name: str, shape: Sequence[int | None]) -> None:
        names = list(self._symbols) if any(size and is_symbol(size) for size in shape) else []
        sizes = [names[size - _FIRST_SYMBOL] if size and is_symbol(size) else size for size in shape]
        self._refine(name, helper.make_tensor_type_proto(self._types[name].tensor_type.elem_type, sizes))

    def _refine(self, name: str, new: Any) -> None:
        """A number is better than a name, and a new name than an old one."""
        old = self._types.get(name)
        if old is None or not old.tensor_type.HasField("shape") and new.HasField("tensor_type"):
            self._types[name] = new
        elif len(old.tensor_type.shape.dim) == len(new.tensor_type.shape.dim):
            for axis, better in zip(old.tensor_type.shape.dim, new.tensor_type.shape.dim):
                if not axis.HasField("dim_value") and better.WhichOneof("value"):
                    axis.CopyFrom(better)

    def _shape_from_values(self, node: Any) -> Sequence[int | None] | None:
        if not node.input or (old := self.shape(node.input[0])) is None:
            return None
        first, second, third, fourth, *_ = (*(self._values.get(name) for name in node.input), None, None, None)
        match node.op_type:
            case "ConstantOfShape" if first is not None:
                return first.tolist()
            case "Expand" if second is not None:
                pairs = itertools.zip_longest(old[::-1], second.tolist()[::-1], fillvalue=1)
                return [_broadcast(*each) for each in pairs][::-1]
            case "Reshape" if second is not None:
                copies = not attribute(node, "allowzero")
                return _reshaped(old, [old[axis] if copies and not n else n for axis, n in enumerate(second.tolist())])
            case "Range" if second is not None and first == 0 and third == 1 and is_symbol(second):
                return [second.item()]
            case "Resize" if fourth is not None and len(fourth) == len(old) and not attribute(node, "axes"):
                return fourth.tolist() if attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch" else None
            case "Slice" if fourth is not None:
                return [None if axis in fourth % len(old) else size for axis, size in enumerate(old)]
        return None

    def _evaluated(self, node: Any) -> np.ndarray | None:
        if node.op_type == "Shape" and (shape := self.shape(node.input[0])) is not None:
            return np.array(shape[attribute(node, "start", 0) : attribute(node, "end")], np.int64)
        if node.op_type not in _FOLDED or not all(name in self._values for name in node.input if name):
            return None
        if (shape := self.shape(node.output[0])) is None or math.prod(shape) > _MOST_ELEMENTS:
            return None
        inputs = [self._values[name] for name in node.input if name]
        symbolic = list(map(_has_symbols, inputs))
        if any(symbolic):
            data = {"Concat": len(inputs), "Where": 3}.get(node.op_type, 1)
            is_moved = node.op_type in _MOVERS and not any(symbolic[data:])
            is_natural = node.op_type in _ARITHMETIC and all((each >= 0).all() for each in inputs)
            is_kept = node.op_type == "Cast" and attribute(node, "to") == onnx.TensorProto.INT64
            is_decided = node.op_type == "Equal" and any((each < 0).all() for each in inputs)
            if not (is_moved or is_natural or is_kept or is_decided):
                return None
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # IREE then tells what is wrong with the node.
            feeds = dict(zip(filter(None, node.input), inputs))
            value = np.array(onnx.reference.ReferenceEvaluator(node, opsets=self._opsets).run(None, feeds)[0])
            if any(symbolic) and node.op_type in _ARITHMETIC:
                unknown = is_symbol(inputs[0]) | is_symbol(inputs[1])
                value[unknown] = [self._symbol() for _ in range(unknown.sum())]
            return value if list(value.shape) == shape and value.dtype == self.dtype(node.output[0]) else None
        return None


def _has_symbols(value: np.ndarray) -> bool:
    return value.dtype == np.int64 and bool(is_symbol(value).any())


def _broadcast(one: int, other: int) -> int | None:
    sizes = {one, other} - {1} or {1}
    return min(sizes) if len(sizes) == 1 or not is_symbol(min(sizes)) else None


def _reshaped(old: Sequence[int], new: Sequence[int]) -> list[int | None]:
    """A size of -1 is known if the symbols cancel, or leave just one."""
    rest, divisor = list(old), 1
    for size in new:
        if size in rest:
            rest.remove(size)
        elif size != -1:
            divisor *= size
    volume = math.prod(rest)
    is_known = divisor and not any(map(is_symbol, {*new} - {*old})) and volume % divisor == 0
    is_plain = is_known and (not any(map(is_symbol, rest)) or volume // divisor in filter(is_symbol, rest))
    return [size if size != -1 else volume // divisor if is_plain else None for size in new]
