"""Importing this registers `experts_implementation="ckiree"` with transformers. docs/experts.md explains it."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import finegrained_fp8, moe
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

from ckiree.ops.experts.problem import GATED
from ckiree.ops.gemm.blocks import LONGEST_SHORT_BLOCK
from ckiree.torch import experts

NAME = "ckiree"

_FUNCTIONS = {
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
    nn.ReLU: "relu",
    activations.ReLUSquaredActivation: "relu2",
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
}
_GATES = {function: name for name, function in GATED.items() if function}
_FP8_CLAMPS = ("gate_softcap", "swiglu_alpha", "limit")


def _activation(module: Any) -> dict[str, Any] | None:
    """The keywords for the module's activation, if the layer has that one."""
    if vars(module).get("has_post_expert_norm") or "_apply_gate" in vars(module):
        return None
    gate, name = type(module)._apply_gate, _FUNCTIONS.get(type(getattr(module, "act_fn", None)))
    if getattr(module, "has_gate", True):
        if gate is GptOssExperts._apply_gate:
            return {"activation": "gpt_oss", "limit": float(module.limit), "slope": float(module.alpha)}
        is_plain = gate is moe._default_apply_gate or (
            gate is finegrained_fp8.FP8Experts._apply_gate
            and all(getattr(module, each, None) is None for each in _FP8_CLAMPS)
        )
        name = _GATES.get(name or "") if is_plain else None
    return {"activation": name} if name else None


def _has_blocks(module: Any) -> bool:
    """Whether its fp8 weights have blocks that their scales' shapes tell."""
    sizes = module.block_size or (0,)
    return module.down_proj.is_floating_point() and all(size and LONGEST_SHORT_BLOCK % size == 0 for size in sizes)


def _scales(stored: Tensor) -> Tensor:
    return (stored.view(torch.uint8) if stored.element_size() == 1 else stored).detach().mT


@torch.compiler.assume_constant_result
def _warn(what: str, kind: str) -> None:
    """Under `torch.compile` it runs while the graph is traced."""
    warnings.warn(f"ckiree lacks the {what} of {kind}, so transformers' grouped_mm runs it", stacklevel=2)


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    is_fp8 = isinstance(module, finegrained_fp8.FP8Experts)
    if not (options := _activation(module)) or is_fp8 and not _has_blocks(module):
        _warn("quantisation" if options else "activation", type(module).__name__)
        stock = finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS if is_fp8 else moe.ALL_EXPERTS_FUNCTIONS
        return stock["grouped_mm"](module, hidden_states, top_k_index, top_k_weights)
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    up, down = getattr(module, first), module.down_proj
    if is_fp8:
        up, down = up.detach(), down.detach()
        options["up_scale"] = _scales(getattr(module, f"{first}_scale_inv"))
        options["down_scale"] = _scales(module.down_proj_scale_inv)
    if not module.is_transposed:
        up, down = up.mT, down.mT
    if module.has_bias:
        options |= {"up_bias": getattr(module, f"{first}_bias"), "down_bias": module.down_proj_bias}
    x = hidden_states
    if x.dtype is not down.dtype and not is_fp8 and not torch.is_autocast_enabled(x.device.type):
        x = x.to(down.dtype)  # As transformers' own layers do.
    result = experts(x, up, down, top_k_index, top_k_weights, **options)
    return result if result.dtype is hidden_states.dtype else result.to(hidden_states.dtype)


moe.ExpertsInterface.register(NAME, experts_forward)
finegrained_fp8.FP8ExpertsInterface.register(NAME, experts_forward)
