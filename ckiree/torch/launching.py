"""The shortest way from tensors to a launch, for callers that have already looked at the tensors' layouts."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ckiree import interrupts
from ckiree.runtime.arguments import Arguments
from ckiree.runtime.kernel import Kernel
from ckiree.runtime.spaces import ALIGNMENT, tensors_on

_LOW_ADDRESS = 1 << 40  # A view of freed storage has its offset for an address, so lower ones get the full checks.


def launcher(kernel: Kernel, examples: Sequence[Tensor]) -> Callable[..., Tensor]:
    """Runs a kernel on its one to three inputs, which have the shapes, strides, types and device of the examples."""
    space = tensors_on(examples[0].device)
    allocators = {
        place: space.allocator(tensor.shape, declared.dtype, declared.order)
        for place, (tensor, declared) in enumerate(zip(examples, kernel.manifest.inputs))
        if not tensor.permute(declared.order).is_contiguous()
    }

    def staged(tensors: Sequence[Tensor]) -> list[Tensor]:
        return [allocators[at]().copy_(each.detach()) if at in allocators else each for at, each in enumerate(tensors)]

    launch = _on_dense(kernel, [each.clone() if each.data_ptr() % ALIGNMENT else each for each in staged(examples)])
    return (lambda *tensors: launch(*staged(tensors))) if allocators else launch


def _on_dense(kernel: Kernel, examples: Sequence[Tensor]) -> Callable[..., Tensor]:
    """Loops and starred arguments would double the time of this."""
    with interrupts.deferred():
        arguments = Arguments(dict(zip(kernel.input_names, examples)), None)
        shortcut = kernel.prepare(arguments).shortcut(arguments, tensors_on(examples[0].device))

    def one(first: Tensor) -> Tensor:
        a = first.data_ptr()
        return shortcut([a], ()) if shortcut and not a % ALIGNMENT and a > _LOW_ADDRESS else kernel(first)

    def two(first: Tensor, second: Tensor, absent: None = None) -> Tensor:
        a, b = first.data_ptr(), second.data_ptr()
        if shortcut and not (a | b) % ALIGNMENT and a > _LOW_ADDRESS < b:
            return shortcut([a, b], ())
        return kernel(first, second)

    def three(first: Tensor, second: Tensor, third: Tensor) -> Tensor:
        a, b, c = addresses = [first.data_ptr(), second.data_ptr(), third.data_ptr()]
        if shortcut and not (a | b | c) % ALIGNMENT and min(addresses) > _LOW_ADDRESS:
            return shortcut(addresses, ())
        return kernel(first, second, third)

    launches: list[Callable[..., Tensor]] = [one, two, three]
    return launches[len(examples) - 1]
