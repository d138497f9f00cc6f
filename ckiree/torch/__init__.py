"""The operations as PyTorch operators, with gradients, and under PyTorch's own. docs/pytorch.md explains them."""

from ckiree.torch.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from ckiree.torch.conversion import convert
from ckiree.torch.gemm import grouped_mm
from ckiree.torch.mixture import experts
from ckiree.torch.modules import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from ckiree.torch.override import disable, enable, report
from ckiree.torch.reduction import reduce
from ckiree.torch.rows import scatter_add_rows

__all__ = [
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "convert",
    "disable",
    "enable",
    "experts",
    "grouped_mm",
    "reduce",
    "report",
    "scatter_add_rows",
]
