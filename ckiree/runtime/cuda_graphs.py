"""A run of launches as one of the driver's graphs, which starts in the time of a few launches."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from ckiree.runtime.cuda import checked, current, is_capturing, starts_early
from ckiree.runtime.launcher import Start
from ckiree.runtime.manifest import Launch

_add_edges = getattr(driver, "cuGraphAddDependencies_v2", driver.cuGraphAddDependencies)  # CUDA 13 drops the suffix.
_PATIENCE = 8  # Calls. Making a graph takes about as long as it would have saved them.
_MOST_COUNTED, _MOST_KEPT = 512, 2048  # Lists of values for one run of launches, and graphs in the process.
_kept: "weakref.WeakSet[Chain]" = weakref.WeakSet()


class Chain:
    """Each kernel is a function, its launch, and the address of a pointer to each of its parameters."""

    def __init__(self, index: int, kernels: Sequence[tuple[Any, Launch, int]]) -> None:
        self._index, self._parameters = index, [_parameters(*each) for each in kernels]
        with current(index):
            graph = checked(driver.cuGraphCreate(0), "make a graph")
            weakref.finalize(self, driver.cuGraphDestroy, graph).atexit = False
            self._nodes = [
                checked(driver.cuGraphAddKernelNode(graph, None, 0, each), "add to a graph")
                for each in self._parameters
            ]
            for (earlier, later), (function, _, _) in zip(itertools.pairwise(self._nodes), kernels[1:]):
                checked(_add_edges(graph, [earlier], [later], [_edge_to(function)], 1), "order a graph")
            self._executable = checked(driver.cuGraphInstantiate(graph, 0), "instantiate a graph")
            weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int, changed: Sequence[int] = ()) -> None:
        """The `changed` kernels read their parameters again. That leaves earlier launches as they were."""
        executable, update = self._executable, driver.cuGraphExecKernelNodeSetParams
        if not changed and not driver.cuGraphLaunch(executable, stream)[0]:
            return  # Entering the context takes as long as this, and is seldom needed.
        with current(self._index):
            for number in changed:
                checked(update(executable, self._nodes[number], self._parameters[number]), "update a graph")
            checked(driver.cuGraphLaunch(executable, stream), "launch a graph")


def for_repeats(one_by_one: Start, chain_for: Callable[[list[Any]], Chain], stream: int) -> Start:
    """A loop's allocator soon gives the same addresses again. Those that keep coming get a graph of their own."""
    known: dict[tuple[Any, ...], int | Chain] = {}

    def start(values: list[Any]) -> None:
        if is_capturing(stream):
            return one_by_one(values)
        if not isinstance(found := known.get(key := tuple(values), 0), int):
            return found.launch(stream)
        one_by_one(values)
        if not found and len(known) >= _MOST_COUNTED:
            known.clear()
        known[key] = found + 1
        if found >= _PATIENCE and len(_kept) < _MOST_KEPT:
            known[key] = chain = chain_for(values)
            _kept.add(chain)

    return start


def _parameters(function: Any, launch: Launch, pointers: int) -> Any:
    node = driver.CUDA_KERNEL_NODE_PARAMS()
    node.func, node.kernelParams, node.sharedMemBytes = function, pointers, launch.shared_bytes
    node.gridDimX, node.gridDimY, node.gridDimZ = launch.blocks, 1, 1
    node.blockDimX, node.blockDimY, node.blockDimZ = launch.threads, 1, 1
    return node


def _edge_to(function: Any) -> Any:
    edge = driver.CUgraphEdgeData()
    if starts_early(function):
        edge.from_port = driver.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        edge.type = driver.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC.value
    return edge
