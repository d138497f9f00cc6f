"""A kernel as CK's builder states it: a signature and an algorithm, which describe themselves even when invalid."""

from ckiree.builder.algorithms import Algorithm, ReduceAlgorithm, Store, ThreadBlock, Transfer, WarpGemm
from ckiree.builder.description import Description
from ckiree.builder.signatures import ConvSignature, GemmSignature, ReduceSignature

__all__ = [
    "Algorithm", "ConvSignature", "Description", "GemmSignature", "ReduceAlgorithm", "ReduceSignature", "Store",
    "ThreadBlock", "Transfer", "WarpGemm",
]  # fmt: skip
