"""Registers an operator with PyTorch, and gives eager calls a way round the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ckiree.errors import ArgumentError, DTypeError

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
Gradients = tuple[Tensor | None, ...]

# Looking a type up is several times quicker than isinstance(value, Tensor) on a value that is none.
_OPTION_TYPES = frozenset((tuple, int, bool, str, type(None)))
_library = torch.library.Library("ckiree", "DEF")
_is_autocast_on = torch._C._is_any_autocast_enabled


def check_floats(name: str, tensor: Tensor, other: Tensor | None = None) -> None:
    """`other` is a second operand, which must have the same type."""
    if tensor.dtype not in FLOATS:
        raise DTypeError(f"{name} is {tensor.dtype}; it must be float16, bfloat16, float32 or float64")
    if other is not None and other.dtype != tensor.dtype:
        raise DTypeError(f"the operands are {tensor.dtype} and {other.dtype}; they must have one type")


def define(
    schema: str,
    *,
    run: Callable[..., Any],
    empty: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Gradients],
    autocast: bool = False,
) -> Callable[..., Any]:
    """Defines `torch.ops.ckiree.<name>`, whose first argument is a tensor, and returns a function that calls it.

    `empty` allocates the result, and so is the fake implementation. `save(ctx, inputs, output)` keeps what
    `backward(ctx, *gradients)` needs, and that returns the gradients of the leading arguments.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.ckiree, name).default
    count = len(operator._schema.arguments)
    run, empty = _refusing_tangents(name, run), _refusing_tangents(name, empty)

    def gradients(ctx: Any, *given: Tensor) -> Gradients:
        if _is_autocast_on():  # Gradients keep the forward pass's types, wherever backward() is called.
            with torch._C._DisableAutocast():
                return gradients(ctx, *given)
        found = backward(ctx, *given)
        return found + (None,) * (count - len(found))

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        save(ctx, arguments, output)
        return output

    def run_autocast(*arguments: Any) -> Any:
        lowered = _autocast(arguments)
        with torch._C._DisableAutocast():
            return operator(*lowered)

    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(operator, empty, lib=_library)
    torch.library.register_autograd(operator, gradients, setup_context=save, lib=_library)
    if autocast:
        for key in ("AutocastCPU", "AutocastCUDA"):
            _library.impl(name, run_autocast, key)
    methods = {"forward": staticmethod(forward), "backward": staticmethod(gradients)}
    function: Any = type(f"ckiree_{name}", (torch.autograd.Function,), methods)

    def call(*arguments: Any) -> Any:
        if torch.compiler.is_compiling() or _needs_dispatcher(arguments):
            return operator(*arguments)
        # Each trip from the dispatcher into Python costs about as much as a launch.
        if autocast and _is_autocast_on():
            arguments = _autocast(arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return function.apply(*arguments)
        return run(*arguments)

    return call


def _refusing_tangents(name: str, implementation: Callable[..., Any]) -> Callable[..., Any]:
    """In forward mode, PyTorch would silently give the result of a custom operator no tangent."""

    def checked(*arguments: Any) -> Any:
        if forward_ad._current_level >= 0:
            raise ArgumentError(f"ckiree's {name} has no forward-mode derivative; use reverse mode")
        return implementation(*arguments)

    return checked


def _needs_dispatcher(arguments: Sequence[Any]) -> bool:
    """Whether something watches the call, or a tensor may have no memory of its own."""
    for each in arguments:
        kind = type(each)
        if kind in PLAIN_TYPES:
            # Autograd passes such tensors as gradients: those of sgn(), and those under is_grads_batched.
            if each._is_zerotensor() or not torch._C._has_storage(each):
                return True
        elif kind not in _OPTION_TYPES and isinstance(each, Tensor):
            return True
    return bool(
        arguments[0].is_meta
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _autocast(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments as autocast gives them to a matrix product: all floats but float64 are lowered."""
    device = "cuda" if arguments[0].is_cuda else "cpu"
    if not torch.is_autocast_enabled(device):
        return tuple(arguments)
    dtype = torch.get_autocast_dtype(device)
    return tuple(each.to(dtype) if type(each) not in _OPTION_TYPES and _can_lower(each) else each for each in arguments)


def _can_lower(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOATS[:3]
