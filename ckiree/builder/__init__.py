"""A kernel as CK's builder states it: a signature and an algorithm, which describe themselves even when invalid."""

from ckiree.builder.algorithms import Algorithm, ReduceAlgorithm, Store, Transfer
from ckiree.builder.description import Description
from ckiree.builder.signatures import ConvSignature, GemmSignature, ReduceSignature
from ckiree.dialects.tile import ThreadBlock, WarpGemm

__all__ = [
    "Algorithm", "ConvSignature", "Description", "GemmSignature", "ReduceAlgorithm", "ReduceSignature", "Store",
    "ThreadBlock", "Transfer", "WarpGemm",
]  # fmt: skip
