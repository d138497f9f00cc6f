"""Grouped GEMM, grouped convolution and reduce with Composable Kernel tiles, compiled through IREE."""

from ckiree.compilation import compile
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.errors import ArgumentError, CkireeError, CompileError, DeviceError, DTypeError, TileError
from ckiree.functions import conv_bwd_data, conv_bwd_weight, conv_fwd, grouped_gemm, reduce
from ckiree.ops import Conv, GroupedGemm, Reduce
from ckiree.ops.problem import ArrayType
from ckiree.runtime.kernel import Kernel, load

__all__ = [
    "ArgumentError", "ArrayType", "CkireeError", "CompileError", "Conv", "DTypeError", "DeviceError", "GroupedGemm",
    "Kernel", "Reduce", "ReduceTile", "Tile", "TileError", "compile", "conv_bwd_data", "conv_bwd_weight", "conv_fwd",
    "grouped_gemm", "load", "reduce",
]  # fmt: skip
