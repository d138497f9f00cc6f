"""Which elementwise results are worth a kernel of their own, since their readers would each compute them again."""

import math
from contextlib import suppress
from typing import Any

from iree.compiler import ir

from ckiree.lowering.reading.buffers import Buffers, is_costly, is_traceable
from ckiree.lowering.reading.operations import (
    Unsupported,
    inputs_of,
    is_storable,
    is_view,
    reduces,
    subscripts,
    users_of,
)


class Sharing:
    """It is asked about each op in turn, so that it knows what earlier kernels have stored."""

    def __init__(self, buffers: Buffers) -> None:
        self._buffers = buffers
        self._loads: dict[ir.Value, set[ir.Value]] = {}  # The buffers of its own size that an element takes.
        self._computed: set[ir.Value] = set()  # What is more than a view of a buffer.
        self._costly: set[ir.Value] = set()
        self._kernels: dict[Any, set[Any]] = {}  # The ops that an op's results end in.
        for op in reversed([each.operation for each in buffers.body]):
            passes_on = is_traceable(op)
            self._kernels[op] = set().union(*map(self._kernels.get, self._users(op))) if passes_on else {op}  # type: ignore[arg-type]

    def is_worth_storing(self, op: Any) -> bool:
        buffers = self._buffers
        if len(op.results) != 1 or op.result in buffers.written or op.result in buffers.constant:
            return False
        if not is_storable(op.result) or not (is_traceable(op) or is_costly(op)):
            return False
        if "ck.stored" in op.attributes:
            return True
        inputs = [each for each in self._tensors_read(op) if each not in buffers.constant]
        traced = [each for each in inputs if each not in buffers.written and each in self._loads]
        large = (each for each in inputs if 2 * _volume(each) > _volume(op.result))
        self._loads[op.result] = set().union(*(self._loads[each] if each in traced else {each} for each in large))
        if is_costly(op) or not self._costly.isdisjoint(traced):
            self._costly.add(op.result)
            return not self._is_passed_on(op)
        if not (is_view(op) or op.name == "tensor.pad") or not self._computed.isdisjoint(traced):
            self._computed.add(op.result)
        is_shared = all(self._kernels[user] != self._kernels[op] for user in self._users(op))
        is_shared &= not _are_gradients(self._kernels[op])
        is_dear = len(self._loads[op.result]) > 1 or self._is_a_factor(op)
        return op.result in self._computed and is_shared and is_dear

    def _tensors_read(self, op: Any) -> list[ir.Value]:
        """A destination that only gives its shape does not count."""
        unread = set()
        if op.name.startswith("linalg."):
            pairs = list(zip(op.operands, op.regions[0].blocks[0].arguments))
            unread = {each for each, _ in pairs} - {each for each, element in pairs if any(True for _ in element.uses)}
        return [each for each in inputs_of(op) if isinstance(each.type, ir.RankedTensorType) and each not in unread]

    def _users(self, op: Any) -> list[Any]:
        users = dict.fromkeys(user for value in op.results for user in users_of(value, self._buffers.body))
        return [user for user in users if user.name != "tensor.dim"]

    def _is_passed_on(self, op: Any) -> bool:
        """Whether one more op can join its kernel, as the division of an average does."""
        user, *others = self._users(op) or [op]
        if others or not is_traceable(user) or is_view(user) or user.name == "tensor.pad" or len(user.results) != 1:
            return False
        constant = self._buffers.constant
        return is_storable(user.result) and all(
            each == op.result or each in constant for each in self._tensors_read(user)
        )

    def _is_a_factor(self, op: Any) -> bool:
        """Whether a contraction reads its result, and so does that many times."""
        return any(
            self._is_a_factor(user) if is_view(user) or user.name == "tensor.pad" else _multiplies(user, op.result)
            for user in self._users(op)
        )


def _are_gradients(ops: set[Any]) -> bool:
    """Whether they may be a convolution's two gradients. The planner decides if their factor is written out."""
    with suppress(Unsupported):
        maps = (subscripts(op) or [] for op in ops if reduces(op))
        windows = [[not all(index.name for index in each) for each in operands] for operands in maps]
        kinds = sorted((each[-1], sum(each), len(each)) for each in windows)
        return len(ops) == 2 and kinds == [(False, 1, 3), (True, 1, 3)]
    return False


def _multiplies(op: Any, value: ir.Value) -> bool:
    return reduces(op) and len(op.operands) - len(op.results) > 1 and value in op.operands


def _volume(tensor: ir.Value) -> int:
    """Run-time sizes are taken to be equal."""
    return math.prod(size if size >= 0 else 64 for size in tensor.type.shape)
