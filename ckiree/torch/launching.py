"""The shortest way from tensors to a launch, for callers that have already looked at the tensors' layouts."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ckiree import interrupts
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.bound import BoundKernel
from ckiree.runtime.caller import LOW_ADDRESS
from ckiree.runtime.calls import DenseCall, Shape, Shortcut, is_dense
from ckiree.runtime.spaces import ALIGNMENT, tensors_on


class Launchers:
    """A kernel with one to three inputs, at any of its sizes. The examples are checked in full, once."""

    def __init__(self, kernel: BoundKernel, examples: Sequence[Tensor]) -> None:
        self._kernel, self._space = kernel.kernel, tensors_on(examples[0].device)
        self._declared = kernel.manifest.inputs[: len(examples)]
        with interrupts.deferred():
            call = kernel.prepare(Arguments(dict(zip(kernel.input_names, examples)), None))
        assert isinstance(call, DenseCall)
        self._call = call

    def like(self, examples: Sequence[Tensor], result_shape: Shape | None) -> Callable[..., Tensor]:
        """Runs it on inputs that have the shapes, strides, types and device of these."""
        shapes = [tuple(each.shape) for each in examples]
        allocators = {
            place: self._space.allocator(shape, declared.dtype, declared.order)
            for place, (shape, tensor, declared) in enumerate(zip(shapes, examples, self._declared))
            if not is_dense(shape, tensor.stride(), declared.order)
        }
        shortcut = self._call.resized(shapes, None, result_shape, self._space)
        launch = _on_dense(shortcut, BoundKernel(self._kernel, {}, result_shape), len(examples))

        def staged(*tensors: Any) -> Tensor:
            return launch(
                *[
                    allocators[at]().copy_(each.detach()) if at in allocators else each
                    for at, each in enumerate(tensors)
                ]
            )

        return staged if allocators else launch


def _on_dense(shortcut: Shortcut | None, kernel: BoundKernel, inputs: int) -> Callable[..., Tensor]:
    """Loops and starred arguments would double the time of this."""

    def one(first: Tensor) -> Tensor:
        a = first.data_ptr()
        return shortcut([a], ()) if shortcut and not a % ALIGNMENT and a > LOW_ADDRESS else kernel(first)

    def two(first: Tensor, second: Tensor, absent: None = None) -> Tensor:
        a, b = first.data_ptr(), second.data_ptr()
        if shortcut and not (a | b) % ALIGNMENT and a > LOW_ADDRESS < b:
            return shortcut([a, b], ())
        return kernel(first, second)

    def three(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        a, b, c = addresses = [first.data_ptr(), second.data_ptr(), third.data_ptr()]
        if shortcut and not (a | b | c) % ALIGNMENT and min(addresses) > LOW_ADDRESS:
            return shortcut(addresses, ())
        return kernel(first, second, third)

    launches: list[Callable[..., Tensor]] = [one, two, three]
    return launches[inputs - 1]
