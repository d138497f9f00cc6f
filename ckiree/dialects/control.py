"""Loops and branches, so that Python's nesting mirrors the regions'."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from iree.compiler import ir
from iree.compiler.dialects import scf

from ckiree.dialects.values import Bool, Int, Value, unify, value_of

State = TypeVar("State")


def _flatten(state: Any) -> list[ir.Value]:
    """The values of a state: one value or number, or nested lists, tuples and dicts of them."""
    if isinstance(state, dict):
        return _flatten(list(state.values()))
    if isinstance(state, list | tuple):
        return [value for part in state for value in _flatten(part)]
    return [value_of(state).ir]


def _rebuild(like: Any, values: Iterator[ir.Value]) -> Any:
    if isinstance(like, dict):
        return {key: _rebuild(part, values) for key, part in like.items()}
    if isinstance(like, list | tuple):
        parts = [_rebuild(part, values) for part in like]
        return like._make(parts) if hasattr(like, "_make") else type(like)(parts)
    return replace(value_of(like), ir=next(values))


def _counted_loop(start: Int, stop: Int, step: Int, carried: list[ir.Value]) -> tuple[scf.ForOp, Value]:
    start, stop = unify(start, stop)
    op = scf.ForOp(start.ir, stop.ir, value_of(step, start.dtype).ir, carried)
    # Schedules unroll in Python where it pays; LLVM's own unrolling only costs compile time.
    op.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    return op, Value(op.induction_variable, start.dtype)


def loop(start: Int, stop: Int, step: Int = 1) -> Iterator[Value]:
    """`for index in loop(0, n):` runs its body once, to build that of a run-time loop."""
    op, index = _counted_loop(start, stop, step, [])
    with ir.InsertionPoint(op.body):
        yield index
        scf.YieldOp([])


def fold(start: Int, stop: Int, initial: State, step: Int = 1) -> Callable[[Callable[[Value, State], State]], State]:
    """Decorates `body(index, state) -> state` as a loop. The function's name then holds the final state."""

    def build(body: Callable[[Value, State], State]) -> State:
        op, index = _counted_loop(start, stop, step, _flatten(initial))
        with ir.InsertionPoint(op.body):
            scf.YieldOp(_flatten(body(index, _rebuild(initial, iter(op.inner_iter_args)))))
        return _rebuild(initial, iter(op.results))

    return build


@contextmanager
def when(condition: Bool) -> Iterator[None]:
    if condition is True:
        yield
        return
    with ir.InsertionPoint(scf.IfOp(value_of(condition).ir).then_block):
        yield
        scf.YieldOp([])


def branch(condition: Bool, then: Callable[[], State], otherwise: Callable[[], State], like: Any = ()) -> State:
    """An if-else whose sides both return a state with the types of `like`, or None."""
    if not isinstance(condition, Value):
        return then() if condition else otherwise()
    op = scf.IfOp(condition.ir, [value.type for value in _flatten(like)], has_else=True)
    for block, side in ((op.then_block, then), (op.else_block, otherwise)):
        with ir.InsertionPoint(block):
            result = side()
            scf.YieldOp([] if result is None else _flatten(result))
    return _rebuild(like, iter(op.results))


def repeat(condition: Callable[[State], Bool], initial: State) -> Callable[[Callable[[State], State]], State]:
    """Decorates `body(state) -> state` as a loop that runs while the condition holds."""

    def build(body: Callable[[State], State]) -> State:
        types = [value.type for value in _flatten(initial)]
        op = scf.WhileOp(types, _flatten(initial))
        test, step = op.before.blocks.append(*types), op.after.blocks.append(*types)
        with ir.InsertionPoint(test):
            scf.ConditionOp(value_of(condition(_rebuild(initial, iter(test.arguments)))).ir, list(test.arguments))
        with ir.InsertionPoint(step):
            scf.YieldOp(_flatten(body(_rebuild(initial, iter(step.arguments)))))
        return _rebuild(initial, iter(op.results))

    return build
