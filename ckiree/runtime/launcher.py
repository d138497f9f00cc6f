"""The ways to run a module, once a call's arrays have been checked and are where it needs them."""

from collections.abc import Callable
from typing import Any, Protocol

from ckiree.runtime.spaces import Array, Space

# Takes the manifest's inputs and outputs, each aligned and dense in its order, and returns the outputs. A module
# without `direct` ignores those given, and returns new ones.
Run = Callable[[list[Array], list[Array]], list[Array]]
# Takes the addresses of those arrays, in a list that it may change.
Start = Callable[[list[Any]], None]


class Executor(Protocol):
    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        """A way to run the module on arrays in `space` that have these run-time sizes."""


class Launcher:
    """An executor of `direct` modules, which needs only the arrays' addresses."""

    def bind_addresses(self, space: Space, sizes: dict[str, int]) -> Start:
        raise NotImplementedError

    def bind(self, space: Space, sizes: dict[str, int]) -> Run:
        start, address = self.bind_addresses(space, sizes), space.address
        anchor = address(space.anchor)

        def run(inputs: list[Array], outputs: list[Array]) -> list[Array]:
            start([address(array) or anchor for array in inputs + outputs])
            return outputs

        return run
