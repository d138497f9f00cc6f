"""A function whose every op has a schedule, as a list of launches over planned buffers."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckiree.lowering.module.calls import Calls
from ckiree.lowering.module.constants import tagged_bytes
from ckiree.lowering.module.executables import Executable, allocated_shared_bytes
from ckiree.lowering.module.signature import size_name
from ckiree.lowering.reading import Reading, is_data
from ckiree.lowering.reading.operations import Unsupported, dtype_of, producer, reassociation
from ckiree.lowering.reading.tracer import Tracer
from ckiree.lowering.spec.expressions import Derived, Extent, Node, Poly
from ckiree.lowering.spec.sizes import Limit, typical, unplanned
from ckiree.lowering.spec.specs import Convolution, limits_of
from ckiree.runtime.formulas import Formula
from ckiree.runtime.manifest import TAG_BYTES, Argument, Bound, Constant, Launch, LaunchList


@dataclass(frozen=True, kw_only=True)
class Program:
    """The function's arguments are the buffers "in0", "in1" and so on."""

    steps: list[Calls]
    outputs: list[str]
    output_shapes: list[list[Poly]]
    updated: str | None  # The argument that the first output starts as.
    constants: dict[str, bytes]
    sizes: dict[str, Poly]  # The bytes of all that the steps write.
    limits: list[Limit]


def program_of(reading: Reading, steps: Sequence[Calls], inputs: Sequence[Argument]) -> Program:
    """Raises Unsupported unless the steps do all that the function does."""
    buffers, tensors = reading.buffers, reading.buffers.tensors()
    arguments = {f"in{number}": argument for number, argument in enumerate(inputs)}
    outputs = [buffers.name(buffers.base(value)) for value in reading.returned]
    if reading.left_to_iree() or len(set(outputs) & reading.shapes.keys()) < len(outputs):
        raise Unsupported("results that no kernel writes")
    old_values = next((name for name, argument in arguments.items() if argument.name == "out"), None)
    sizes = {
        name: math.prod(shape, start=Poly.of(dtype_of(tensors[name]).bytes)) for name, shape in reading.shapes.items()
    }
    steps = _needed(_in_place(steps, outputs, old_values), outputs, sizes)

    read = dict.fromkeys(name for calls in steps for each in calls.launches for name in each.reads)
    outside = [name for name in read if name not in arguments and name not in sizes]
    shapes = [Tracer(buffers).shape(value) for value in reading.returned]
    limits = [*(each for calls in steps for each in limits_of(calls.match.spec)), *_split_axes(reading, arguments)]
    needed_sizes = [
        *sizes.values(),
        *(size for shape in shapes for size in shape),
        *(size for calls in steps for each in calls.launches for size in (each.blocks, *each.sizes)),
        *(size for each in limits for size in each.children),
    ]
    if not all(
        size.is_size and all(name.partition(".")[0] in arguments for name in size.names) for size in needed_sizes
    ):
        raise Unsupported("sizes that the arguments' shapes do not give")
    if not all(is_data(producer(tensors[name])) for name in outside):
        raise Unsupported("data that is not in the module")
    return Program(
        steps=steps,
        outputs=outputs,
        output_shapes=shapes,
        updated=next((old_values for calls in steps if old_values and calls.match.initial == old_values), None),
        constants={name: tagged_bytes(tensors[name]) for name in outside},
        sizes=sizes,
        limits=list(dict.fromkeys(limits)),
    )


def _split_axes(reading: Reading, arguments: Mapping[str, Argument]) -> Iterator[Limit]:
    """Kernels index an argument by the sizes that it is expanded to, so it must have those."""
    tracer = Tracer(reading.buffers)
    for op in (each.operation for each in reading.buffers.body if each.operation.name == "tensor.expand_shape"):
        if argument := arguments.get(reading.buffers.names.get(op.operands[0], "")):
            parts = tracer.shape(op.result)
            for axis, size, group in zip(argument.order, tracer.shape(op.operands[0]), reassociation(op)):
                if size != (whole := math.prod((parts[each] for each in group), start=Poly.of(1))):
                    yield Limit(f"axis {axis} of {argument.name}", size, whole, whole)


def _in_place(steps: Sequence[Calls], outputs: list[str], old_values: str | None) -> list[Calls]:
    """A step that updates part of a buffer takes it over. The first output shares its memory with `old_values`."""
    steps, gone = list(steps), set[str]()
    for calls in list(steps):
        match = calls.match
        if not gone.isdisjoint([*match.reads, match.initial]):
            raise Unsupported("a tensor that is read after it has been updated")
        if outputs[:1] and outputs[0] in match.writes and old_values:
            is_joint = isinstance(spec := match.spec, Convolution) and (spec.weights_gradient or spec.operand_copy)
            if is_joint and old_values in match.reads:
                raise Unsupported("a tensor that one op may read after another in its kernel has updated it")
            gone.add(old_values)
        if match.initial and (match.initial, match.writes) != (old_values, outputs[:1]):
            if match.initial in outputs or not any(match.initial in each.writes for each in steps):
                raise Unsupported("an update of a tensor that must stay as it is")
            gone.add(match.initial)
            steps = [each.renamed({match.initial: match.writes[0]}) for each in steps]
    return steps


def _needed(steps: list[Calls], outputs: list[str], sizes: dict[str, Poly]) -> list[Calls]:
    """IREE drops a dispatch whose results are empty or unread, so no launch may look for one."""
    wanted, kept = set(outputs), []
    for calls in reversed(steps):
        runs = any(name in wanted and sizes[name].terms for name in calls.writes)
        kept.append(calls if runs else replace(calls, launches=[], scratch={}))
        wanted.update(name for each in kept[-1].launches for name in each.reads)
    return kept[::-1]


def launch_list(
    program: Program, into: str, inputs: Sequence[Argument], outputs: Sequence[Argument]
) -> tuple[LaunchList, list[Argument]]:
    """Also gives the outputs, with a name for each run-time size."""
    launches = [each for calls in program.steps for each in calls.launches]
    given = [*(f"in{number}" for number in range(len(inputs))), *program.outputs, *program.constants]
    sizes = program.sizes | {name: size for calls in program.steps for name, size in calls.scratch.items()}
    slots = _slots(launches, {name: size for name, size in sizes.items() if name not in given})
    numbers = {name: number for number, name in enumerate(given)}
    numbers |= {name: len(given) + number for number, slot in enumerate(slots) for name in slot}
    formulas = _Formulas(inputs)
    known = {size for each in inputs for size in each.shape}

    def with_sizes(output: Argument, stored: list[Poly]) -> Argument:
        shape = list(output.shape)
        for axis, size in zip(output.order, stored):
            if isinstance(shape[axis], str) and shape[axis] not in known:
                shape[axis] = formulas.named(size, f"{output.name}.{axis}")
        return replace(output, shape=shape)

    outputs = list(map(with_sizes, outputs, program.output_shapes))
    return LaunchList(
        into=into,
        derived=formulas.derived,
        bounds=[
            Bound(
                what=each.what, size=formulas.of(each.size), least=formulas.of(each.least), most=formulas.of(each.most)
            )
            for each in program.limits
        ],
        constants=[
            Constant(bytes=len(data) - TAG_BYTES, tag=data[-TAG_BYTES:].hex()) for data in program.constants.values()
        ],
        scratch=[_largest([sizes[name] for name in slot], formulas) for slot in slots],
        launches=[
            Launch(
                name=each.name,
                blocks=formulas.of(each.blocks),
                threads=each.dispatch.threads,
                shared_bytes=allocated_shared_bytes(each.dispatch),
                buffers=[numbers[name] for name in each.reads + each.writes],
                sizes=[
                    *map(formulas.of, each.sizes),
                    *(f"{inputs[given.index(name)].name}.{word}" for name, word in each.scalars),
                ],
            )
            for each in launches
        ],
    ), list(outputs)


def _slots(launches: Sequence[Executable], sizes: dict[str, Poly]) -> list[list[str]]:
    """Buffers that share memory, since no two of them are needed at once. The largest choose first."""
    uses: dict[str, list[int]] = {}
    for number, each in enumerate(launches):
        for name in sizes.keys() & {*each.reads, *each.writes}:
            uses.setdefault(name, []).append(number)
    slots: list[list[str]] = []
    for name in sorted(uses, key=lambda name: (-typical(sizes[name]), uses[name][0], name)):
        for slot in slots:
            if all(uses[other][-1] < uses[name][0] or uses[name][-1] < uses[other][0] for other in slot):
                slot.append(name)
                break
        else:
            slots.append([name])
    return slots


def _largest(sizes: list[Poly], formulas: "_Formulas") -> Formula:
    fixed = [size.static for size in sizes if size.static is not None]
    varying = dict.fromkeys(size for size in sizes if size.static is None)
    return _applied("max", [*sorted(fixed)[-1:], *map(formulas.of, varying)])


class _Formulas:
    """Sizes as the manifest has them. What is no sum or product gets a name, so that it is computed once."""

    def __init__(self, inputs: Sequence[Argument]) -> None:
        self._inputs = inputs
        self._names: dict[Node, str] = {}
        self.derived: dict[str, Formula] = {}

    def of(self, size: Extent) -> Formula:
        return self._polynomial(unplanned(Poly.of(size)))

    def _polynomial(self, size: Poly) -> Formula:
        terms = [
            _applied("product", [*[scale] * (scale != 1 or not factors), *map(self._factor, factors)])
            for factors, scale in size.terms
        ]
        return _applied("sum", terms or [0])

    def named(self, size: Poly, name: str) -> int | str:
        if isinstance(formula := self.of(size), list):
            self.derived[name] = formula
        return name if isinstance(formula, list) else formula

    def _factor(self, factor: Node) -> Formula:
        if not isinstance(factor, Derived):
            return size_name(repr(factor), self._inputs)
        if factor not in self._names:
            formula = [factor.function, *map(self._polynomial, factor.arguments)]
            self.derived[self._names.setdefault(factor, f"size{len(self._names)}")] = formula
        return self._names[factor]


def _applied(function: str, arguments: list[Formula]) -> Formula:
    return arguments[0] if len(arguments) == 1 else [function, *arguments]
