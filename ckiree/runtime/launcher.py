"""The ways to run a module, once a call's arrays have been checked and are where it needs them."""

from collections.abc import Callable
from typing import Any, Protocol

from ckiree.runtime.spaces import Array, Space

# Takes the manifest's inputs and outputs, each aligned and dense in its order, and returns the outputs. A module
# without `direct` ignores those given, and returns new ones.
Run = Callable[[list[Array], list[Array]], list[Array]]
# Takes the addresses of those arrays, in a list that it may change.
Start = Callable[[list[Any]], None]

_SPARE_BYTES = 256  # In place of an empty array, which has no address. A masked load may read a buffer's start.


class Executor(Protocol):
    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        """A way to run the module on arrays in `space` that have these run-time sizes."""


class Launcher:
    """An executor of `direct` modules, which needs only the arrays' addresses."""

    def bind_addresses(self, space: Space, sizes: dict[str, int]) -> Start:
        raise NotImplementedError

    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        start, address = self.bind_addresses(space, sizes), space.address
        allocate_spare = space.allocator([_SPARE_BYTES], "uint8")

        def run(inputs: list[Array], outputs: list[Array]) -> list[Array]:
            # Nothing is kept between calls, since this may run inside the memory pool of a CUDA graph.
            arrays = [array if address(array) else allocate_spare() for array in inputs + outputs]
            start(list(map(address, arrays)))
            return outputs

        return run
