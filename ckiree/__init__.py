"""Grouped GEMM, grouped convolution and reduce with Composable Kernel tiles, compiled through IREE."""

import importlib
from typing import TYPE_CHECKING, Any

from ckiree import interrupts

if TYPE_CHECKING:
    from ckiree.compilation import compile
    from ckiree.dialects.tile import ReduceTile, Tile
    from ckiree.errors import ArgumentError, CkireeError, CompileError, DeviceError, DTypeError, TileError
    from ckiree.functions import conv_bwd_data, conv_bwd_weight, conv_fwd, experts, grouped_gemm, reduce
    from ckiree.ops import Conv, Experts, GroupedGemm, Reduce
    from ckiree.ops.problem import ArrayType
    from ckiree.runtime.kernel import Kernel, load

__all__ = [
    "ArgumentError", "ArrayType", "CkireeError", "CompileError", "Conv", "DTypeError", "DeviceError", "Experts",
    "GroupedGemm", "Kernel", "Reduce", "ReduceTile", "Tile", "TileError", "compile", "conv_bwd_data", "conv_bwd_weight",
    "conv_fwd", "experts", "grouped_gemm", "load", "reduce",
]  # fmt: skip
_EXPORTS = {
    "compilation": "compile",
    "dialects.tile": "ReduceTile Tile",
    "errors": "ArgumentError CkireeError CompileError DeviceError DTypeError TileError",
    "functions": "conv_bwd_data conv_bwd_weight conv_fwd experts grouped_gemm reduce",
    "ops": "Conv Experts GroupedGemm Reduce",
    "ops.problem": "ArrayType",
    "runtime.kernel": "Kernel load",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # A type checker would take every name for an attribute.

    def __getattr__(name: str) -> Any:
        """Imports a name at its first use, so that the command's help does not wait for NumPy and IREE."""
        for module, names in _EXPORTS.items():
            if name in names.split():
                with interrupts.deferred():
                    return globals().setdefault(name, getattr(importlib.import_module(f"ckiree.{module}"), name))
        raise AttributeError(f"module 'ckiree' has no attribute {name!r}")
