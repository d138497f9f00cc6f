"""Replaces what we take of a graph by regions."""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch.fx import Graph, Node

from ckiree.background import queue
from ckiree.errors import CkireeError, CompileError
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import Space, dense_strides
from ckiree.runtime.torch_internals import writes_in_place
from ckiree.torch import reports
from ckiree.torch.backend.arrays import Array
from ckiree.torch.backend.chores import Chore, gathered
from ckiree.torch.backend.convolutions import Routed, routed_convolutions, serve_alone
from ckiree.torch.backend.factoring import factor_sums
from ckiree.torch.backend.inductor import fake_mode, has_static_inputs
from ckiree.torch.backend.linalg import module_of
from ckiree.torch.backend.regions import Form, Region, region_operator
from ckiree.torch.backend.storage import Storage
from ckiree.torch.backend.translation import Translation
from ckiree.torch.backend.units import Unit, units_of
from ckiree.torch.conv_problems import Layer

_MOST_UNITS = 40  # In a region. None of its kernels starts before all its results are allocated.
_LEAST_RUNS, _FEW_BYTES, _FIRST_BYTES = 10, 128 << 20, 64 << 20
_AS_STRIDED = "it calls as_strided on an image, which ckiree would turn channels last"


def take_over(graph: Graph) -> None:
    if any(map(_addresses_an_image, graph.nodes)):
        return reports.record("a graph", ["all"], _AS_STRIDED)
    convolutions, nodes = routed_convolutions(graph), {}
    # A region may read an input earlier than its nodes did, so nothing may have written to one by then.
    is_functional = convolutions.keys() <= set(itertools.takewhile(lambda node: not writes_in_place(node), graph.nodes))
    for node, routed in convolutions.items():
        if is_functional and routed.is_all_ours and has_static_inputs(node):
            nodes[node] = routed
    if nodes:
        factor_sums(graph)
        device = next(iter(nodes.values())).layer.device
        _fuse(graph, {node: routed for node, routed in nodes.items() if routed.layer.device == device})
    for node, routed in convolutions.items():
        if node.users:
            serve_alone(node, routed)
        else:
            reports.record_routes(routed.layer, routed.problems)


def _addresses_an_image(node: Node) -> bool:
    if node.op != "call_function" or "as_strided" not in str(node.target) or not isinstance(node.args[0], Node):
        return False
    return sum(type(size) is not int or size > 1 for size in node.args[0].meta["val"].shape[1:]) > 1


def _fuse(graph: Graph, convolutions: dict[Node, Routed]) -> None:
    layer, refused = next(iter(convolutions.values())).layer, set[Node]()
    while True:
        storage = Storage(Translation(graph, convolutions, refused), graph.output_node())
        units, chores = gathered(units_of(storage))
        modules = {unit: module_of(unit, storage.in_memory) for unit in units if unit not in chores}
        kernels: dict[Unit, Kernel | Chore] = {**_compiled(modules, layer.space), **chores}
        if len(kernels) == len(units):
            break
        # All of a unit's nodes, and the readers of its arrays that stand for none.
        failed = [array for unit in units if unit not in kernels for array in unit.arrays]
        for array in failed:
            if array.node is None:
                failed += array.readers
            else:
                refused.update(
                    [array.node, array.node.args[0]] if array.node.target is operator.getitem else [array.node]
                )
    nodes, values = list(graph.nodes), {each: each.node for each in storage.borrowed}
    runs = list(_runs(units))
    for number, run in enumerate(runs):
        later = {each for others in runs[number + 1 :] for unit in others for each in unit.inputs}
        with graph.inserting_before(nodes[run[0].position]):
            values |= _insert_region(
                graph, run, kernels, values, later | storage.exported | storage.updates.keys(), layer
            )
    for unit in units:
        for array in unit.outputs:
            if array in unit.overwrites:
                graph.erase_node(storage.updates[array])
            elif array in values and array.node:
                array.node.replace_all_uses_with(values[array])
    graph.eliminate_dead_code()


def _compiled(modules: dict[Unit, str], space: Space) -> dict[Unit, Kernel]:
    """Without the units that cannot be built."""
    kernels = {}
    for text in modules.values():
        queue.start(text, space)
    queue.wait()
    for unit, text in modules.items():
        try:
            kernels[unit] = _kernel(text, space)
        except CkireeError as error:
            names = ", ".join(str(each.node) for each in unit.arrays if each.node)
            reports.record(f"the graph's nodes {names}", ["fusion"], str(error))
    return kernels


def _kernel(text: str, space: Space) -> Kernel:
    kernel = queue.kernel(text, space)
    if not kernel.manifest.direct:
        raise CompileError(next((each.reason for each in kernel.manifest.left_to_iree), "it is no list of launches"))
    kernel.preload(space.index)
    return kernel


def _runs(units: Sequence[Unit]) -> Iterator[list[Unit]]:
    """Each can run where its first unit can. A region's inputs are not freed before it ends, so they are kept few.

    Memory is fullest when the backward pass begins, so a region holds no more than those before it have freed.
    """
    written = {array for unit in units for array in unit.arrays}
    borrowed = {unit: [each for each in unit.inputs if each not in written] for unit in units}
    last_readers = {array: unit for unit in units for array in borrowed[unit]}
    most_held = max(sum(each.bytes for each in last_readers) // _LEAST_RUNS, _FEW_BYTES)
    run, held, freed = list[Unit](), 0, 0
    for unit in units:
        is_full = len(run) == _MOST_UNITS or held > min(max(freed, _FIRST_BYTES), most_held)
        if run and (is_full or any(each.position >= run[0].position for each in borrowed[unit])):
            yield run
            run, held, freed = [], 0, freed + held
        run.append(unit)
        held += sum(each.bytes for each in borrowed[unit] if last_readers[each] is unit)
    yield from [run] * bool(run)


def _insert_region(
    graph: Graph,
    units: list[Unit],
    kernels: Mapping[Unit, Kernel | Chore],
    values: dict[Array, Node],
    wanted: set[Array],
    layer: Layer,
) -> dict[Array, Node]:
    """Gives the nodes of its results that are `wanted` elsewhere."""
    overwrites = {new: old for unit in units for new, old in unit.overwrites.items()}
    fresh = [array for unit in units for array in unit.outputs if array not in overwrites]
    updated = list(overwrites.values())
    own = {*fresh, *updated}
    inputs = list(dict.fromkeys(each for unit in units for each in unit.inputs if each not in own))
    slots = {array: slot for slot, array in enumerate([*inputs, *updated, *fresh])}
    forms, results = list(map(_form, slots)), [each for each in fresh if each in wanted]
    slots |= {new: slots[old] for new, old in overwrites.items()}
    steps = [(kernels[unit], [slots[each] for each in unit.inputs + unit.outputs]) for unit in units]
    chores = [(work, used) for work, used in steps if not isinstance(work, Kernel)]
    launches = [(work, used) for work, used in steps if isinstance(work, Kernel)]
    given = len(inputs) + len(updated)
    region = Region(forms, given, chores, launches, [slots[each] for each in results], layer.space, layer.device)

    operands = [values[each] for each in inputs], [values[each] for each in updated]
    node = graph.call_function(region_operator(len(results)), (region.number, *operands))
    with fake_mode():
        expected = [form.empty(layer.device) for form in forms[:given]]
        arguments = (region.number, expected[: len(inputs)], expected[len(inputs) :])
        node.meta |= {"val": node.target(*arguments), "eager_input_vals": (arguments, {})}
    if len(results) <= 1:
        return dict.fromkeys(results, node)
    found = {array: graph.call_function(operator.getitem, (node, number)) for number, array in enumerate(results)}
    for item, value in zip(found.values(), node.meta["val"]):
        item.meta["val"] = value
    return found


def _form(array: Array) -> Form:
    """With the strides that it was traced with, if those differ only on axes of size 1."""
    ones = [axis for axis, size in enumerate(array.shape) if size == 1]
    strides = dense_strides(array.shape, [*ones, *array.order])
    traced = array.node.meta["val"].stride() if array.node else strides
    is_same = all(traced[axis] == strides[axis] for axis in array.order)
    return Form(array.shape, traced if is_same else strides, getattr(torch, array.dtype.name))
