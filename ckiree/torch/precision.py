"""What PyTorch's settings allow for products of float32."""

import os

import torch
from torch import Tensor

from ckiree.ops.conv.problem import Conv
from ckiree.runtime.spaces import Space
from ckiree.runtime.torch_internals import float32_precision, is_cudnn_on, is_onednn_on

FEW_FLOPS = 10**8  # They take a GPU less time than a launch takes the host, whatever the kernel.
_NARROW_CHANNELS, _NARROW_WEIGHT_CHANNELS = 8, 32  # Of a group. Up to these, multiply-adds are as fast as TF32.
_IS_TF32_BANNED = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"  # NVIDIA's libraries obey it above all else.


def conv_setting(on_gpu: bool) -> str | bool:
    """The precision of the library that PyTorch convolves with, or False if that library is turned off."""
    if on_gpu:
        return is_cudnn_on() and float32_precision("cuda", "conv")
    return is_onednn_on() and float32_precision("mkldnn", "conv")


def conv_compute_dtype(problem: Conv, space: Space) -> str | None:
    """TF32 where it is allowed and worth having, rounded as cuDNN rounds it."""
    allows_tf32 = space.driver == "cuda" and conv_setting(True) == "tf32" and not _IS_TF32_BANNED
    if not allows_tf32 or problem.dtype != "float32" or problem.flops <= FEW_FLOPS:
        return None
    sizes = problem.sizes()
    narrow = _NARROW_WEIGHT_CHANNELS if problem.direction == "bwd_weight" and sizes["g"] > 1 else _NARROW_CHANNELS
    return "tf32_rounded" if max(sizes["c"], sizes["k"]) > narrow else None


def matmul_compute_dtype(a: Tensor) -> str | None:
    allows_tf32 = a.dtype is torch.float32 and a.is_cuda and float32_precision("cuda", "matmul") == "tf32"
    return "tf32_rounded" if allows_tf32 and not _IS_TF32_BANNED else None
