"""Writes MLIR text the way people and front ends do, with none of the package's own builders."""

import re
from typing import NamedTuple

import numpy as np

from ckiree.dialects.dtypes import BY_MLIR

MULTIPLY_ADD = "%p = arith.mulf %x0, %x1 : f32; %r = arith.addf %x2, %p : f32"


class Value(NamedTuple):
    name: str
    type: str

    def __str__(self):
        return self.name

    @property
    def element(self):
        return re.sub(r"tensor<([\d?]+x)*|>", "", self.type)

    @property
    def shape(self):
        return re.findall(r"([\d?]+)x", self.type)


def type_of(text):
    """ "3x?5xf32" is a tensor whose second size, 5 in the test, is dynamic. "f32" is a scalar."""
    return f"tensor<{re.sub(r'[?][0-9]+', '?', text)}>" if text[0] in "?0123456789" else text


def sample(text, seed):
    """Small integers, whose sums are exact in any order."""
    shape, dtype = [int(size) for size in re.findall(r"(\d+)x", text)], BY_MLIR[re.sub(r"[?]?\d+x", "", text)].name
    values = np.random.default_rng(seed).integers(-2, 3, shape)
    return np.asarray(values > 0 if dtype == "bool" else values).astype(dtype)


class Function:
    def __init__(self, *types):
        self.arguments = [Value(f"%arg{number}", type_of(each)) for number, each in enumerate(types)]
        self.lines = []

    def text(self, results, name="@main"):
        results = [results] if isinstance(results, Value) else results
        arguments, types = ", ".join(f"{each}: {each.type}" for each in self.arguments), _types(results)
        return "\n".join(
            [f"func.func {name}({arguments}) -> ({types}) {{", *self.lines, f"return {_list(results)}", "}"]
        )

    def op(self, text, type_):
        """`text` ends with the result's type wherever it holds a $."""
        value = Value(f"%v{len(self.lines)}", type_of(type_))
        self.lines.append(f"{value} = {text.replace('$', value.type)}")
        return value

    def constant(self, number, type_="index"):
        return self.op(f"arith.constant {number} : $", type_)

    def dim(self, tensor, axis):
        return self.op(f"tensor.dim {tensor}, {self.constant(axis)} : {tensor.type}", "index")

    def empty(self, type_, *sizes):
        return self.op(f"tensor.empty({', '.join(map(str, sizes))}) : $", type_)

    def like(self, tensor, element=None):
        sizes = [self.dim(tensor, axis) for axis, size in enumerate(tensor.shape) if size == "?"]
        return self.empty("x".join([*tensor.shape, element or tensor.element]), *sizes)

    def zeros(self, type_, *sizes):
        empty = self.empty(type_, *sizes)
        return self.named("fill", [self.constant("0" if empty.element[0] == "i" else "0.0", empty.element)], empty)

    def named(self, op, inputs, out, attributes=""):
        out = self.zeros(out) if isinstance(out, str) else out
        return self.op(f"linalg.{op} {attributes} ins({_list(inputs)}) outs({_list([out])}) -> $", out.type)

    def matmul(self, a, b, attributes="", element="f32"):
        sizes = [self.dim(each, axis) for axis, each in enumerate((a, b)) if each.shape[axis] == "?"]
        return self.named("matmul", [a, b], self.zeros(f"{a.shape[0]}x{b.shape[1]}x{element}", *sizes), attributes)

    def generic(self, subscripts, inputs, out, body=MULTIPLY_ADD, attributes=""):
        """`subscripts` is like "m k, k n -> m n". `body` turns the elements %x0, %x1... into %r."""
        out = self.zeros(out) if isinstance(out, str) else out
        operands, loops = re.split(r",|->", subscripts), list(dict.fromkeys(re.findall("[a-z]", subscripts)))
        maps = ", ".join(f"affine_map<({', '.join(loops)}) -> ({', '.join(each.split())})>" for each in operands)
        kinds = ", ".join('"parallel"' if loop in operands[-1] else '"reduction"' for loop in loops)
        elements = ", ".join(f"%x{number}: {each.element}" for number, each in enumerate([*inputs, out]))
        return self.op(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} ins({_list(inputs)}) "
            f"outs({_list([out])}) {attributes and 'attrs = ' + attributes} {{ ^bb0({elements}):\n"
            f"{body.replace(';', chr(10))}\nlinalg.yield %r : {out.element} }} -> $",
            out.type,
        )

    def map(self, body, *inputs, element=None):
        """An elementwise op. Inputs of a lower rank are broadcast, as in NumPy."""
        letters = "abcdef"[: len(inputs[0].shape)]
        operands = ", ".join(" ".join(letters[len(letters) - len(each.shape) :]) for each in inputs)
        return self.generic(f"{operands} -> {' '.join(letters)}", inputs, self.like(inputs[0], element), body)

    def binary(self, op, left, right):
        return self.map(f"%r = arith.{op} %x0, %x1 : {left.element}", left, right)

    def relu(self, x):
        zero = self.constant("0.0", x.element)
        compare = f"%c = arith.cmpf ugt, %x0, {zero} : {x.element}"
        return self.map(f"{compare}; %r = arith.select %c, %x0, {zero} : {x.element}", x)

    def transpose(self, x, *order):
        out = self.empty("x".join([*(x.shape[axis] for axis in order), x.element]))
        return self.op(f"linalg.transpose ins({_list([x])}) outs({_list([out])}) permutation = {list(order)}", out.type)

    def broadcast(self, x, type_, *axes):
        out = self.empty(type_)
        return self.op(f"linalg.broadcast ins({_list([x])}) outs({_list([out])}) dimensions = {list(axes)}", type_)

    def pad(self, x, low, high, number="0.0"):
        fill, indices = self.constant(number, x.element), ", ".join(f"%i{axis}: index" for axis in range(len(low)))
        type_ = "x".join([*(str(int(size) + a + b) for size, a, b in zip(x.shape, low, high)), x.element])
        body = f"{{ ^bb0({indices}): tensor.yield {fill} : {x.element} }}"
        return self.op(f"tensor.pad {x} low{low} high{high} {body} : {x.type} to $", type_)

    def slice(self, x, offsets, sizes, type_, strides=None):
        return self.op(f"tensor.extract_slice {x}{_window(offsets, sizes, strides)} : {x.type} to $", type_)

    def insert(self, part, whole, offsets, sizes):
        return self.op(
            f"tensor.insert_slice {part} into {whole}{_window(offsets, sizes)} : {part.type} into $", whole.type
        )

    def expand(self, x, groups, type_):
        shape = ", ".join(type_.split("x")[:-1])
        return self.op(f"tensor.expand_shape {x} {groups} output_shape [{shape}] : {x.type} into $", type_)

    def collapse(self, x, groups, type_):
        return self.op(f"tensor.collapse_shape {x} {groups} : {x.type} into $", type_)

    def index_at(self, table, position):
        entry = self.op(f"tensor.extract {table}[{position}] : {table.type}", table.element)
        return self.op(f"arith.index_cast {entry} : {entry.type} to $", "index")

    def loop(self, count, initial, body):
        """The first of the values that `body(g, *carried)` updates."""
        first, end, step = map(self.constant, (0, count, 1))
        name = f"%loop{len(self.lines)}"
        carried = [Value(f"{name}_{number}", each.type) for number, each in enumerate(initial)]
        pairs = ", ".join(f"{inner} = {outer}" for inner, outer in zip(carried, initial))
        self.lines.append(
            f"{name}:{len(initial)} = scf.for %g = {first} to {end} step {step} "
            f"iter_args({pairs}) -> ({_types(initial)}) {{"
        )
        self.lines.append(f"scf.yield {_list(body(Value('%g', 'index'), *carried))} }}")
        return Value(f"{name}#0", initial[0].type)


def _types(values):
    return ", ".join(each.type for each in values)


def _list(values):
    return f"{', '.join(map(str, values))} : {_types(values)}"


def _window(offsets, sizes, strides=None):
    return "".join(f"[{', '.join(map(str, each))}]" for each in (offsets, sizes, strides or [1] * len(sizes)))
