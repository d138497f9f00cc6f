"""Registers an operator with PyTorch, and gives eager calls a way round the dispatcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.utils.flop_counter import register_flop_formula

from ckiree.errors import ArgumentError, DTypeError
from ckiree.runtime.torch_internals import (
    any_requires_grad,
    below_autograd,
    has_storage,
    is_autocast_on,
    is_forward_mode,
    is_watched,
    is_zero_tensor,
    without_autocast,
)

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LOWERED = FLOATS[:3]  # By autocast.
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))
Gradients = tuple[Tensor | None, ...]

library = torch.library.Library("ckiree", "DEF")
_is_grad_on = torch.is_grad_enabled


def check_floats(name: str, dtype: torch.dtype, other: torch.dtype | None = None) -> None:
    """`other` is the type of a second operand, which must be the same."""
    if dtype not in FLOATS:
        raise DTypeError(f"{name} is {dtype}; it must be float16, bfloat16, float32 or float64")
    if other is not None and other is not dtype:
        raise DTypeError(f"the operands are {dtype} and {other}; they must have one type")


def define(
    schema: str,
    *,
    run: Callable[..., Any],
    empty: Callable[..., Any],
    save: Callable[..., None],
    backward: Callable[..., Gradients],
    autocast: bool = False,
    flops: Callable[..., int] | None = None,
    foresee: Callable[..., None] = lambda *arguments: None,
) -> Callable[..., Any]:
    """Defines `torch.ops.ckiree.<name>`, whose tensors are its first arguments, and returns a function that calls it.

    `empty` allocates the result, and so is the fake implementation. `save(ctx, inputs, output)` keeps what
    `backward(ctx, *gradients)` needs, and that returns the gradients of the leading arguments. `flops` takes the
    result's shape, and the arguments with shapes for tensors. `foresee` is shown the calls that a compiler may be
    tracing.
    """
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.ckiree, name).default
    tensors = schema.partition("->")[0].count("Tensor")

    def gradients(ctx: Any, *given: Tensor) -> Gradients:
        if is_autocast_on():  # Gradients keep the forward pass's types, wherever backward() is called.
            with without_autocast():
                return gradients(ctx, *given)
        found = backward(ctx, *given)
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))

    def redispatch(*arguments: Any) -> Any:
        with below_autograd():
            return operator(*arguments)

    apply = quick_apply(_function(name, run, save, gradients))
    apply_watched = _function(name, redispatch, save, gradients).apply

    def run_autograd(*arguments: Any) -> Any:
        """Compiled graphs enter here. Going on through the dispatcher would be a second trip into Python."""
        operands, arguments = arguments[:tensors], _with_tuples(arguments)
        needs_gradient = _is_grad_on() and any_requires_grad(*operands)
        if needs_dispatcher(operands):
            foresee(*arguments)
            return apply_watched(*arguments) if needs_gradient else redispatch(*arguments)
        return apply(*arguments) if needs_gradient else run(*arguments)

    def run_autocast(*arguments: Any) -> Any:
        lowered = autocast_operands(arguments[:tensors])
        with without_autocast():
            return operator(*lowered, *arguments[tensors:])

    def run_fake(*arguments: Any) -> Any:
        result = empty(*arguments)
        foresee(*arguments)
        return result

    library.impl(name, _refusing_tangents(name, run), "CompositeExplicitAutograd")
    library.impl(name, run_autograd, "Autograd")
    torch.library.register_fake(operator, _refusing_tangents(name, run_fake), lib=library)
    if flops:
        register_flop_formula(operator.overloadpacket)(lambda *arguments, out_shape: flops(out_shape, *arguments))
    if autocast:
        for key in ("AutocastCPU", "AutocastCUDA"):
            library.impl(name, run_autocast, key)

    def call(*arguments: Any) -> Any:
        operands = arguments[:tensors]
        if is_compiling() or needs_dispatcher(operands):
            return operator(*arguments)
        # Each trip from the dispatcher into Python costs about as much as a launch.
        if autocast and is_autocast_on():
            arguments = (*autocast_operands(operands), *arguments[tensors:])
        if _is_grad_on() and any_requires_grad(*operands):
            return apply(*arguments)
        return run(*arguments)

    return call


def _function(name: str, run: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]) -> Any:
    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(f"ckiree_{name}", (torch.autograd.Function,), methods)


def quick_apply(function: Any) -> Callable[..., Any]:
    """An autograd function's `apply` without its wrapper, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply


def _with_tuples(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """The dispatcher passes lists, which cannot be part of a key."""
    return tuple([tuple(each) if type(each) is list else each for each in arguments])


def _refusing_tangents(name: str, implementation: Callable[..., Any]) -> Callable[..., Any]:
    """In forward mode, PyTorch would silently give the result of a custom operator no tangent."""

    def checked(*arguments: Any) -> Any:
        if is_forward_mode():
            raise ArgumentError(f"ckiree's {name} has no forward-mode derivative; use reverse mode")
        return implementation(*_with_tuples(arguments))

    return checked


def needs_dispatcher(tensors: Sequence[Any]) -> bool:
    """Whether something watches the call, or a tensor may have no memory of its own."""
    return not are_plain(tensors) or tensors[0].is_meta or is_forward_mode() or is_watched()


def are_plain(tensors: Sequence[Any]) -> bool:
    for each in tensors:
        # Autograd passes such tensors as gradients: those of sgn(), and those under is_grads_batched.
        if each is not None and (type(each) not in PLAIN_TYPES or is_zero_tensor(each) or not has_storage(each)):
            return False
    return True


def computed_type(tensor: Tensor) -> torch.dtype:
    """The type that autocast gives an operand of a matrix product."""
    return (is_autocast_on() and tensor.dtype in _LOWERED and _autocast_type(tensor)) or tensor.dtype


def _autocast_type(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def autocast_operands(tensors: Sequence[Any]) -> Sequence[Any]:
    if (dtype := _autocast_type(tensors[0])) is None:
        return tensors
    return [
        each if each is None or each.dtype is dtype or each.dtype not in _LOWERED else each.to(dtype=dtype)
        for each in tensors
    ]
