"""A tile's fields, grouped as in CK's builder. Unlike a tile, an algorithm may break the rules."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from ckiree.builder.tree import Tree
from ckiree.dialects.tile import GEMM_SPECIALIZATIONS, ReduceShape, ReduceTile, ThreadBlock, Tile, WarpGemm

_CONV_SPECIALIZATIONS = {
    "Filter1x1Pad0": "FILTER_1X1_PAD0",
    "Filter1x1Stride1Pad0": "FILTER_1X1_STRIDE1_PAD0",
    "Filter3x3": "FILTER_3x3",
    "OddC": "ODD_C",
}


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """How A or B gets from global memory to LDS."""

    cluster_lengths: tuple[int, ...] | None = None
    cluster_order: tuple[int, ...] | None = None
    src_access_order: tuple[int, ...] | None = None
    src_vector_dim: int | None = None
    src_scalar_per_vector: int | None = None
    dst_scalar_per_vector: int | None = None
    lds_extra: int | None = None

    def tree(self, rows: int | None, depth: int | None, k1: int | None) -> Tree:
        return {
            "Tile dimensions": (_ratio([depth], [k1]), rows, k1),
            "The innermost K subdimension size": k1,
            "Thread cluster lengths": self.cluster_lengths,
            "Spatial thread distribution over the data tile": self.cluster_order,
            "The order of accessing data tile axes": self.src_access_order,
            "Vectorized memory access axis index (with contiguous memory)": self.src_vector_dim,
            "Vector access (GMEM read) instruction size": self.src_scalar_per_vector,
            "Vector access (LDS write) instruction size": self.dst_scalar_per_vector,
            "LDS data layout padding (to prevent bank conflicts)": self.lds_extra,
        }


@dataclass(frozen=True, kw_only=True)
class Store:
    """How C gets from registers to global memory."""

    shuffle_m_xdl: int | None = None
    shuffle_n_xdl: int | None = None
    cluster_lengths: tuple[int, ...] | None = None
    scalar_per_vector: int | None = None

    def tree(self) -> Tree:
        return {
            "Data shuffle (number of gemm instructions per iteration)": (self.shuffle_m_xdl, self.shuffle_n_xdl),
            "Spatial thread distribution used to store data": self.cluster_lengths,
            "Vector access (GMEM write) instruction size": self.scalar_per_vector,
        }


# Each part of an algorithm, with its class and the prefix that its fields have in a tile.
_PARTS: dict[str, tuple[Any, str]] = {
    "thread_block": (ThreadBlock, ""),
    "warp_gemm": (WarpGemm, ""),
    "a": (Transfer, "a_"),
    "b": (Transfer, "b_"),
    "c": (Store, "c_"),
}


@dataclass(frozen=True, kw_only=True)
class Algorithm:
    """Of a convolution or a GEMM."""

    thread_block: ThreadBlock = ThreadBlock()
    warp_gemm: WarpGemm = WarpGemm()
    a: Transfer = Transfer()
    b: Transfer = Transfer()
    c: Store = Store()
    specialization: str | None = None
    pipeline: str | None = None
    scheduler: str | None = None
    split_k: int | None = None
    num_prefetch: int | None = None
    direct_load: int | None = None
    num_groups_to_merge: int | None = None
    transpose_src_scalar_per_vector: int | None = None
    transpose_dst_scalar_per_vector: int | None = None

    @classmethod
    def of(cls, tile_fields: Mapping[str, Any]) -> Self:
        rest = _known(tile_fields, Tile)
        parts = {
            name: part(**{each.name: rest.pop(prefix + each.name, None) for each in fields(part)})
            for name, (part, prefix) in _PARTS.items()
        }
        return cls(**parts, **rest)

    def tile(self) -> Tile:
        """Raises TileError if a rule is broken."""
        flat = asdict(self)
        for name, (_, prefix) in _PARTS.items():
            flat |= {prefix + field: value for field, value in flat.pop(name).items()}
        return Tile(**flat)

    def tree(self, *, is_conv: bool) -> Tree:
        block, warp, named = self.thread_block, self.warp_gemm, str(self.specialization or "Default")
        depth = block.k_per_block or _ratio([block.k0_per_block, warp.k1], [])
        padding = named.replace("Padding", "_Padding") if named in GEMM_SPECIALIZATIONS else "Default"
        specialization = "DEFAULT" if named in GEMM_SPECIALIZATIONS else _CONV_SPECIALIZATIONS.get(named, named)
        extras = {
            "Parts of K": self.split_k,
            "Prefetch stages": self.num_prefetch,
            "Direct load": self.direct_load,
            "Groups merged": self.num_groups_to_merge,
            "Transpose read size": self.transpose_src_scalar_per_vector,
            "Transpose write size": self.transpose_dst_scalar_per_vector,
        }
        return {
            "Thread block size": block.block_size,
            "Data tile size": (block.m_per_block, block.n_per_block, depth),
            "Gemm padding": padding.upper(),
            **({"Convolution specialization": specialization} if is_conv else {}),
            "Pipeline version": str(self.pipeline or "v1").upper(),
            "Pipeline scheduler": str(self.scheduler or "Default").upper(),
            **{label: value for label, value in extras.items() if value is not None},
            "Warp Gemm parameters:": {
                "subtile size": (warp.m_per_xdl, warp.n_per_xdl),
                "Number of warp gemm iterations": (warp.m_xdl_per_wave, warp.n_xdl_per_wave),
            },
            "Memory access:": {
                "A Tile transfer:": self.a.tree(block.m_per_block, depth, warp.ak1 or warp.k1),
                "B Tile transfer:": self.b.tree(block.n_per_block, depth, warp.bk1 or warp.k1),
                "C Tile transfer:": self.c.tree(),
            },
        }


@dataclass(frozen=True, kw_only=True)
class ReduceAlgorithm(ReduceShape):
    @classmethod
    def of(cls, tile_fields: Mapping[str, Any]) -> Self:
        return cls(**_known(tile_fields, ReduceTile))

    def tile(self) -> ReduceTile:
        """Raises TileError if a rule is broken."""
        return ReduceTile(**asdict(self))

    def tree(self) -> Tree:
        return {
            "Warps in a block": self.block_warps,
            "Block tile size": self.block_tile,
            "Warp tile size": self.warp_tile,
            "Thread tile size": self.thread_tile,
            "Blocks on a compute unit": self.blocks_per_cu,
        }


def _known(values: Mapping[str, Any], tile_class: type[Tile] | type[ReduceTile]) -> dict[str, Any]:
    tile_class.from_dict(dict.fromkeys(values))  # Checks the names alone.
    return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}


def _ratio(above: list[Any], below: list[Any]) -> int | None:
    """Of two products, if every factor is a positive integer and so is the result."""
    if not all(isinstance(each, int) and each > 0 for each in above + below):
        return None
    quotient, remainder = divmod(math.prod(above), math.prod(below))
    return None if remainder else quotient
