"""The operations as PyTorch operators, with gradients. docs/pytorch.md explains them."""

from ckiree.torch.conv import conv1d, conv2d, conv3d
from ckiree.torch.gemm import grouped_mm
from ckiree.torch.modules import Conv1d, Conv2d, Conv3d, convert
from ckiree.torch.reduction import reduce
from ckiree.torch.rows import scatter_add_rows

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "convert",
    "grouped_mm",
    "reduce",
    "scatter_add_rows",
]
