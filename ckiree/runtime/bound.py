"""A kernel, with the values for a call that its arrays do not give."""

import functools
from collections.abc import Callable
from typing import Any

from ckiree.runtime.arguments import Arguments
from ckiree.runtime.caller import Caller
from ckiree.runtime.calls import Call, Shape
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.resizing import Classes


class BoundKernel:
    """It takes a `Kernel`'s arrays in order, but no `scalars`, and needs no `out` to tell its result's shape.

    `classes` says which other sizes the same kernel is to serve.
    """

    def __init__(
        self, kernel: Kernel, scalars: dict[str, float], result_shape: Shape | None, classes: Classes | None = None
    ) -> None:
        self.kernel, self._scalars, self._result_shape, self.classes = kernel, scalars, result_shape, classes
        self.manifest, self.input_names = kernel.manifest, [name for name in kernel.input_names if name not in scalars]

    def prepare(self, arguments: Arguments) -> Call:
        arguments.scalars, arguments.result_shape = self._scalars, self._result_shape
        return self.kernel.prepare(arguments)

    def preload(self, index: int = 0) -> None:
        self.kernel.preload(index)

    def through_iree(self) -> "BoundKernel":
        return BoundKernel(self.kernel.through_iree(), self._scalars, self._result_shape)

    def __call__(self, *inputs: Any, out: Any = None) -> Any:
        return self._run((*inputs, out))

    @functools.cached_property
    def _run(self) -> Callable[..., Any]:
        twin = BoundKernel(self.kernel, self._scalars, self._result_shape)  # A cycle would delay freeing the kernel.
        return Caller(lambda _: twin, self.input_names, listed=self.kernel.takes_lists).run
