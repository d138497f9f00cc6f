"""What a function's attributes say about its run-time sizes, and the sizes of its padded tensors."""

from collections.abc import Mapping
from typing import Any

from ckiree.dialects import attributes
from ckiree.errors import ArgumentError
from ckiree.lowering.reading.operations import producer
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.expressions import Derived, Poly, Same
from ckiree.lowering.spec.sizes import Limit
from ckiree.lowering.spec.specs import sizes_of, with_trees


def without_pads(tracer: Tracer, size: Poly) -> Poly:
    """With each axis of a padded tensor in terms of what was padded."""
    changes, tensors = {}, tracer.buffers.tensors()
    for name in size.names:
        buffer, _, axis = name.partition(".")
        if axis and (op := producer(tensors[buffer])) and op.name == "tensor.pad":
            parts = zip(tracer.mixed(op, "low"), tracer.shape(op.operands[0]), tracer.mixed(op, "high"))
            changes[name] = without_pads(tracer, sum(list(parts)[int(axis)], Poly()))
    return size.rewrite(changes)


def planned(tracer: Tracer, spec: Same, guesses: Mapping[str, int], other: int) -> tuple[Same, tuple[Limit, ...]]:
    """The spec with a typical value for each run-time size, and with the multiples that its argument promises.

    Without a `ck.typical`, a size takes its value from `guesses`, or else it is `other`.
    """
    changes, limits = {}, []
    for name in sizes_of(spec):  # type: ignore[arg-type]
        size, (what, value, multiple) = Poly.of(name), _described(tracer, name)
        changes[name] = Derived.of("planned", size // multiple, max((value or guesses.get(name, other)) // multiple, 1))
        changes[name] *= multiple
        if multiple > 1:
            limits.append(Limit(f"the remainder of {what} by {multiple}", size % multiple, 0, 0))
    return with_trees(spec, lambda tree: tree.rewrite(changes)), tuple(limits)


def _described(tracer: Tracer, name: str) -> tuple[str, int, int]:
    """A size in words, its typical value or 0, and what it is a multiple of."""
    (buffer, axis), function = name.split("."), tracer.buffers.body.owner
    tensor, entry = tracer.buffers.tensors()[buffer], {}
    if producer(tensor) is None and (described := attributes.raw(function.attributes, "arg_attrs", None)):
        entry = described[int(buffer.removeprefix("in"))]

    def on_axis(key: str, default: int) -> Any:
        given = attributes.read(entry, key, [default] * tensor.type.rank)
        if not (isinstance(given, list) and len(given) == tensor.type.rank and all(type(n) is int for n in given)):
            raise ArgumentError(f"{key} is {given!r}; it must have a number for each axis of its {tensor.type}")
        return max(given[int(axis)], default)

    return (
        f"axis {axis} in memory of {attributes.read(entry, 'ck.name', buffer)}",
        on_axis("ck.typical", 0),
        on_axis("ck.multiples", 1),
    )
