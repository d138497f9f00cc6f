"""A signature and an algorithm as text."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ckiree.builder.algorithms import Algorithm, ReduceAlgorithm
from ckiree.builder.signatures import ConvSignature, GemmSignature, ReduceSignature
from ckiree.builder.tree import Tree, drawn
from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.dialects.tile_text import fields_of
from ckiree.errors import DTypeError, TileError
from ckiree.ops import Conv, GroupedGemm, Reduce
from ckiree.ops.problem import Problem

_SIGNATURES: dict[type, Any] = {Conv: ConvSignature, GroupedGemm: GemmSignature, Reduce: ReduceSignature}


@dataclass(frozen=True)
class Description:
    """Without an algorithm, the compiler chooses one."""

    signature: ConvSignature | GemmSignature | ReduceSignature
    algorithm: Algorithm | ReduceAlgorithm | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.signature, tuple(_SIGNATURES.values())):
            raise DTypeError(f"signature is a {type(self.signature).__name__}; for a problem, use Description.of")
        wanted = _algorithm_class(self.signature)
        if self.algorithm is not None and not isinstance(self.algorithm, wanted):
            raise DTypeError(f"algorithm is a {type(self.algorithm).__name__}; this signature takes {wanted.__name__}")

    @classmethod
    def of(cls, problem: Problem, tile: Tile | ReduceTile | Mapping[str, Any] | str | None = None) -> Self:
        """`tile` may also be a tile's fields or CK's text for one, neither of which has to be valid."""
        if type(problem) not in _SIGNATURES:
            raise DTypeError(f"problem is a {type(problem).__name__}; it must be a GroupedGemm, Conv or Reduce")
        signature = _SIGNATURES[type(problem)].of(problem)
        if tile is None:
            return cls(signature)
        given = fields_of(tile) if isinstance(tile, str) else tile if isinstance(tile, Mapping) else tile.given()
        return cls(signature, _algorithm_class(signature).of(given))

    def fault(self) -> str | None:
        """The first of CK's rules that the algorithm breaks."""
        try:
            if self.algorithm:
                self.algorithm.tile()
        except TileError as error:
            return str(error)
        return None

    def brief(self) -> str:
        return self.signature.names()[0]

    def detailed(self) -> str:
        tree: Tree = {"Signature": self.signature.tree(), "Algorithm": "chosen by the compiler"}
        if isinstance(self.algorithm, Algorithm):
            tree["Algorithm"] = self.algorithm.tree(is_conv=isinstance(self.signature, ConvSignature))
        elif self.algorithm:
            tree["Algorithm"] = self.algorithm.tree()
        if fault := self.fault():
            tree["Invalid"] = fault
        return "\n".join([self.signature.names()[1], *drawn(tree)])


def _algorithm_class(signature: object) -> type[Algorithm] | type[ReduceAlgorithm]:
    return ReduceAlgorithm if isinstance(signature, ReduceSignature) else Algorithm
