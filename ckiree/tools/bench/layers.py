"""A whole expert layer in PyTorch, as a peer and as a reference. A problem that `keeps` stands for both passes."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from ckiree.ops import Experts
from ckiree.runtime.torch_internals import grouped_mm
from ckiree.tools.bench.cases import TRAINED
from ckiree.tools.bench.pytorch import decoded, swiglu
from ckiree.torch import experts

Inputs = dict[str, Any]


def passes(problem: Experts, layer: Callable[..., torch.Tensor], inputs: Inputs) -> Callable[[], Any]:
    """A call that gives the result, and if the problem keeps, the gradients too. x doubles as the result's gradient."""
    if not problem.keeps:
        return lambda: layer(**inputs)
    leaves = {name: inputs[name].detach().requires_grad_() for name in TRAINED}

    def both() -> tuple[torch.Tensor, ...]:
        result = layer(**inputs | leaves)
        return result.detach(), *torch.autograd.grad(result, list(leaves.values()), inputs["x"])

    return both


def ours(problem: Experts, inputs: Inputs) -> Callable[[], Any]:
    return passes(problem, lambda **given: experts(**given, packing=problem.packing), inputs)


def dequantised(problem: Experts, inputs: Inputs) -> Inputs:
    """With matrices in the type of x."""
    plain = dict(inputs)
    for name in ("up", "down"):
        if blocks := problem.blocks(name):
            plain[name] = decoded(inputs[name], plain.pop(f"{name}_scale"), blocks, problem.packing, inputs["x"].dtype)
    return plain


def sorted_layer(x: Any, up: Any, down: Any, index: Any, weights: Any) -> torch.Tensor:
    """On PyTorch's grouped product."""
    chosen, order = index.flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, torch.arange(1, len(up) + 1, device=x.device), out_int32=True)
    tokens = order // index.shape[1]
    hidden = swiglu(grouped_mm(x.index_select(0, tokens), up, offs=ends)) * weights.flatten().gather(0, order)[:, None]
    return torch.zeros_like(x).index_add_(0, tokens, grouped_mm(hidden, down, offs=ends))


def looped_layer(x: Any, up: Any, down: Any, index: Any, weights: Any) -> torch.Tensor:
    """One expert after another."""
    places, parts = [], []
    for expert, (first, second) in enumerate(zip(up.unbind(), down.unbind())):
        tokens, choices = torch.where(index == expert)
        hidden = swiglu(functional.linear(x[tokens], first.mT))
        places.append(tokens)
        parts.append(functional.linear(hidden, second.mT) * weights[tokens, choices, None])
    return torch.zeros_like(x).index_add(0, torch.cat(places), torch.cat(parts))


def expected(problem: Experts, inputs: Inputs, wide: torch.dtype) -> list[torch.Tensor]:
    exact = {
        name: each.to(wide) if each.is_floating_point() else each for name, each in dequantised(problem, inputs).items()
    }
    found = passes(problem, looped_layer, exact)()
    return list(found) if problem.keeps else [found]
