"""Importing this registers `experts_implementation="ckiree"` with transformers. docs/experts.md explains it."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations
from transformers.integrations import moe

from ckiree.ops.experts.problem import GATED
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
_GPT_OSS_GATE = "transformers.models.gpt_oss.modeling_gpt_oss", "GptOssExperts._apply_gate"


def _activation(module: Any) -> dict[str, Any] | None:
    """The keywords for the module's activation, if the layer has that one."""
    if getattr(module, "has_post_expert_norm", False) or "_apply_gate" in vars(module):
        return None
    gate, name = type(module)._apply_gate, _FUNCTIONS.get(type(getattr(module, "act_fn", None)))
    if getattr(module, "has_gate", True):
        if (gate.__module__, gate.__qualname__) == _GPT_OSS_GATE:
            return {"activation": "gpt_oss", "limit": float(module.limit), "slope": float(module.alpha)}
        name = _GATES.get(name or "") if gate is moe._default_apply_gate else None
    return {"activation": name} if name else None


def experts_forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if not (options := _activation(module)):
        if not torch.compiler.is_compiling():
            warnings.warn(
                f"ckiree lacks the activation of {type(module).__name__}, so grouped_mm runs it", stacklevel=2
            )
        return moe.grouped_mm_experts_forward(module, hidden_states, top_k_index, top_k_weights)
    first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
    up, down = getattr(module, first), module.down_proj
    if not module.is_transposed:
        up, down = up.mT, down.mT
    if module.has_bias:
        options |= {"up_bias": getattr(module, f"{first}_bias"), "down_bias": module.down_proj_bias}
    result = experts(hidden_states, up, down, top_k_index, top_k_weights, **options)
    return result if result.dtype is hidden_states.dtype else result.to(hidden_states.dtype)


moe.ExpertsInterface.register(NAME, experts_forward)
