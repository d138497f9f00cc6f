"""Does at compile time what depends only on constants, and stores weights in the order in which kernels read them."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from iree.compiler import ir

from ckiree.dialects.dtypes import BOOL, DType
from ckiree.lowering.model import LEAST_WEIGHT_BYTES
from ckiree.lowering.planning.activations import with_cheap_activations
from ckiree.lowering.planning.packing import Packing, packing_of
from ckiree.lowering.planning.relaxing import widened, with_constants_joined
from ckiree.lowering.reading import Reading
from ckiree.lowering.reading.fusion import Match
from ckiree.lowering.reading.operations import producer
from ckiree.lowering.reading.weights import elements_of, is_data, new_weight
from ckiree.lowering.schedules.cpu.winograd_plans import transformed_weights
from ckiree.lowering.spec.epilogues import Epilogue
from ckiree.lowering.spec.evaluation import evaluate, is_computable
from ckiree.lowering.spec.expressions import Apply, Const, Expr, Load, Node, Operand, Poly, Sum, converted
from ckiree.lowering.spec.specs import Convolution, Elements, Elementwise, Gemm, Reduction, Spec, buffers_of
from ckiree.lowering.spec.strides import is_wide
from ckiree.lowering.spec.terms import with_terms
from ckiree.lowering.targets import Target

Sizes = Mapping[str, int]
Change = Callable[[Expr, Sizes], Expr]

_MOST_WIDENED_BYTES = 1 << 20  # A table of up to this size may be wider than its sources.
_MOST_LOST = 4  # Scaled weights may be this many roundings off, as a whole. More means that they underflow.


def fold_constants(reading: Reading, target: Target, *, relaxed: bool) -> None:
    """Unless the arithmetic is `relaxed`, each value is still computed by the same steps."""
    folder = _Folder(reading, target)
    if relaxed or folder.constants:
        reading.matches = [folder.folded(match, relaxed) for match in reading.matches]


class _Folder:
    def __init__(self, reading: Reading, target: Target) -> None:
        self._buffers, self._target = reading.buffers, target
        self.constants = {name: each for name, each in self._buffers.tensors().items() if is_data(producer(each))}
        self._tables: dict[Any, Load] = {}
        self.is_constant = functools.cache(self._is_constant)

    def folded(self, match: Match, relaxed: bool) -> Match:
        spec = match.spec
        if relaxed:
            spec = _changed(spec, self._relaxed)
        if isinstance(spec, Gemm | Convolution):
            spec = self._with_packed_weights(spec, relaxed)
        spec = _changed(spec, self._tabulated)
        if isinstance(spec, Convolution) and spec.epilogue.terms:
            spec = with_terms(spec)
            spec = self._with_transformed_weights(spec) if relaxed else spec
        return replace(match, spec=spec, reads=[name for name in buffers_of(spec) if name not in match.writes])

    def _relaxed(self, value: Expr, _: Sizes) -> Expr:
        return with_constants_joined(with_cheap_activations(widened(value), self._target), self.is_constant)

    def _is_constant(self, item: Node) -> bool:
        if isinstance(item, Load) and item.buffer not in self.constants:
            return False
        return is_computable(item) and all(map(self.is_constant, item.children))

    def _values(self, value: Expr, sizes: Sizes) -> np.ndarray:
        return evaluate(value, sizes, lambda name: elements_of(self.constants[name]))

    def _fits(self, value: Expr, sizes: Sizes) -> bool:
        """Whether its table is known, and no larger than what it is made of. Quantised weights thus stay small."""
        if not self.is_constant(value) or not value.names <= sizes.keys() or value.dtype == BOOL:
            return False
        loads = value.find(Load)
        stored = sum(math.prod(self.constants[load.buffer].type.shape) * load.dtype.bytes for load in loads)
        needed = math.prod(sizes[name] for name in value.names) * value.dtype.bytes
        return bool(loads) and 0 < needed <= max(stored, min(2 * stored, _MOST_WIDENED_BYTES), LEAST_WEIGHT_BYTES)

    def _table(self, value: Expr, packing: Packing, values: np.ndarray | None = None) -> Load:
        if (key := (value, *packing.sizes.items(), packing.offset)) not in self._tables:
            values = self._values(value, packing.sizes) if values is None else values
            self._tables[key] = self._stored(packing.arranged(values), value.dtype, packing.offset)
        return self._tables[key]

    def _stored(self, values: np.ndarray, dtype: DType, offset: Poly) -> Load:
        with ir.InsertionPoint.at_block_begin(self._buffers.body):
            constant = new_weight(values, dtype)
        self.constants[name := self._buffers.name(constant)] = constant
        return Load(name, dtype, offset, is_wide(values.size))

    def _tabulated(self, value: Expr, sizes: Sizes) -> Expr:
        @functools.cache
        def visit(item: Expr) -> Expr:
            if not isinstance(item, Apply | Load):
                return item
            if self.is_constant(item) and not item.names and item.dtype != BOOL and not item.dtype.is_fp8:
                return Const(self._values(item, {}).item(), item.dtype)
            if isinstance(item, Load) or not self._fits(item, sizes):
                return replace(item, arguments=tuple(map(visit, item.arguments))) if isinstance(item, Apply) else item
            used = {name: size for name, size in sizes.items() if name in item.names}
            return self._table(item, Packing(used))

        return visit(value)

    def _with_packed_weights(self, spec: Any, relaxed: bool) -> Any:
        weights = spec.b.value if isinstance(spec, Gemm) else spec.inputs.get("w")
        packing = weights and packing_of(spec, weights, self._target)
        if not packing or not self._fits(weights, packing.sizes):
            return spec
        values = None
        if relaxed and (scaled := _scaled_sum(spec.epilogue)) and self._may_scale(spec, weights, scaled, packing):
            exact = Apply("arith.mulf", scaled.dtype, (converted(weights, scaled.dtype), scaled.arguments[1]))
            if (values := _rounded(self._values(exact, packing.sizes), weights.dtype)) is not None:
                weights = converted(exact, weights.dtype)
                spec = replace(spec, epilogue=spec.epilogue.rewrite({scaled: scaled.arguments[0]}))
        if not (isinstance(weights, Load) and weights.offset == packing.offset):
            weights = self._table(weights, packing, values)
        if isinstance(spec, Gemm):
            return replace(spec, b=Operand(weights))
        return replace(spec, inputs=spec.inputs | {"w": weights})

    def _with_transformed_weights(self, conv: Convolution) -> Convolution:
        weights = conv.inputs.get("w")
        if not isinstance(weights, Load) or not self.is_constant(weights):
            return conv
        found = transformed_weights(conv, lambda: self._values(weights, conv.sizes("w")), self._target)
        return replace(conv, transformed=self._stored(found[0], weights.dtype, found[1])) if found else conv

    def _may_scale(self, spec: Any, weights: Expr, scaled: Apply, packing: Packing) -> bool:
        scale, is_plain_float = scaled.arguments[1], weights.dtype.is_float and not weights.dtype.is_fp8
        shared = {"g", "n"} if isinstance(spec, Gemm) else {"g", "k" if spec.direction == "y" else "c"}
        return is_plain_float and self.is_constant(scale) and scale.names <= shared & packing.sizes.keys()


def _scaled_sum(epilogue: Epilogue) -> Apply | None:
    """The product of the sum and something, if the sum has no other use."""
    users = [
        each for store in epilogue.stores for each in store.find(Node) if any(isinstance(c, Sum) for c in each.children)
    ]
    user = users[0] if len(set(users)) == 1 else None
    return user if isinstance(user, Apply) and user.op == "arith.mulf" and isinstance(user.arguments[0], Sum) else None


def _rounded(exact: np.ndarray, dtype: DType) -> np.ndarray | None:
    """Unless the type's range would spoil them."""
    with np.errstate(all="ignore"):
        values = exact.astype(dtype.name, copy=False)
        if not np.isfinite(values).all():
            return None
        lost = 0 if values.dtype == exact.dtype else np.linalg.norm(values.astype(exact.dtype) - exact)
        return values if not lost or lost <= _MOST_LOST * 2.0 ** -(dtype.mantissa + 2) * np.linalg.norm(exact) else None


def _changed(spec: Spec, change: Change) -> Spec:
    """`change` gets each value, and the static sizes of its names in the order of memory."""

    def value(item: Expr, sizes: Mapping[str, Any]) -> Expr:
        static = {name: Poly.of(size).static for name, size in sizes.items()}
        return change(item, {name: size for name, size in static.items() if size is not None})

    def stores(epilogue: Epilogue, sizes: Mapping[str, Any]) -> Epilogue:
        return replace(
            epilogue, stores=tuple(replace(each, value=value(each.value, sizes)) for each in epilogue.stores)
        )

    match spec:
        case Convolution():
            inputs = {name: value(each, spec.sizes(name)) for name, each in spec.inputs.items()}
            return replace(spec, inputs=inputs, epilogue=stores(spec.epilogue, spec.sizes(spec.direction)))
        case Gemm():
            sizes = {"g": spec.groups, "m": spec.m, "n": spec.n, "k": spec.k}
            a = replace(spec.a, value=value(spec.a.value, sizes))
            b = replace(spec.b, value=value(spec.b.value, sizes if spec.column.name == "n" else {}))
            return replace(spec, a=a, b=b, epilogue=stores(spec.epilogue, sizes))
        case Reduction():
            elements = Elements(tuple(value(each, spec.kept | spec.reduced) for each in spec.elements.values))
            return replace(spec, elements=elements, epilogue=stores(spec.epilogue, spec.kept))
        case Elementwise():
            return replace(spec, store=replace(spec.store, value=value(spec.store.value, spec.sizes)))
    return spec
