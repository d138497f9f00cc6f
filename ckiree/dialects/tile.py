"""Composable Kernel's tile parameters and the rules between them. A field left as None is chosen by the compiler."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral
from typing import Any, Self

from ckiree.dialects.tile_text import fields_of
from ckiree.errors import TileError

CK_WAVE, _RDNA_WAVE = 64, 32
GEMM_SPECIALIZATIONS = ("Default", *(f"{axes}Padding" for axes in ("M", "N", "K", "MN", "MK", "NK", "MNK")))
CONV_SPECIALIZATIONS = ("Default", "Filter1x1Pad0", "Filter1x1Stride1Pad0", "Filter3x3", "OddC")
_CHOICES = {
    "specialization": GEMM_SPECIALIZATIONS + CONV_SPECIALIZATIONS[1:],
    "pipeline": ("v1", "v2", "v3", "v4", "v5", "v6"),
    "scheduler": ("Default", "Intrawave", "Interwave"),
}
_LARGEST = 1 << 16


@dataclass(frozen=True, kw_only=True, repr=False)
class _Fields:
    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None:
                continue
            if field.name in _CHOICES:
                if not isinstance(value, str) or value not in _CHOICES[field.name]:
                    raise TileError(f"tile {field.name}={value!r} must be one of {', '.join(_CHOICES[field.name])}")
            elif "tuple" in str(field.type):
                if not isinstance(value, list | tuple):
                    raise TileError(f"tile {field.name}={value!r} must be a list of integers")
                object.__setattr__(self, field.name, tuple(_count(field.name, each) for each in value))
            else:
                object.__setattr__(self, field.name, _count(field.name, value))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        names = [field.name for field in fields(cls)]
        for name in values:
            if name not in names:
                raise TileError(f"{cls.__name__} has no field {name!r}; it has {', '.join(names)}")
        return cls(**values)

    @classmethod
    def parse(cls, text: str) -> Self:
        """From a CK type string, or from template arguments as they stand in CK's source."""
        return cls.from_dict(fields_of(text))

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"


def _count(name: str, value: Any) -> int:
    least = 0 if name.endswith(("_order", "_extra", "direct_load")) else 1
    if isinstance(value, float | str) and (whole := re.fullmatch(r"(\d{1,9})(\.0)?", str(value))):
        value = int(whole[1])  # As a table that is saved as JSON has it.
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= _LARGEST:
        raise TileError(f"tile {name} holds {value!r}; it takes integers from {least} to {_LARGEST}")
    return int(value)


def _quotient(whole: int | None, part: int | None, whole_name: str, part_name: str) -> int | None:
    if whole is None or part is None:
        return None
    if whole % part:
        raise TileError(f"tile {part_name} ({part}) must divide {whole_name} ({whole})")
    return whole // part


# CK's builder groups these fields as they are, so its algorithms share the classes.
@dataclass(frozen=True, kw_only=True)
class ThreadBlock:
    block_size: int | None = None
    m_per_block: int | None = None
    n_per_block: int | None = None
    k_per_block: int | None = None
    k0_per_block: int | None = None


@dataclass(frozen=True, kw_only=True)
class WarpGemm:
    k1: int | None = None
    ak1: int | None = None
    bk1: int | None = None
    m_per_xdl: int | None = None
    n_per_xdl: int | None = None
    m_xdl_per_wave: int | None = None
    n_xdl_per_wave: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class Tile(_Fields, WarpGemm, ThreadBlock):
    """The tiling of a GEMM or convolution. docs/tiles.md explains each field."""

    split_k: int | None = None
    num_prefetch: int | None = None
    direct_load: int | None = None
    a_cluster_lengths: tuple[int, ...] | None = None
    a_cluster_order: tuple[int, ...] | None = None
    a_src_access_order: tuple[int, ...] | None = None
    a_src_vector_dim: int | None = None
    a_src_scalar_per_vector: int | None = None
    a_dst_scalar_per_vector: int | None = None
    a_lds_extra: int | None = None
    b_cluster_lengths: tuple[int, ...] | None = None
    b_cluster_order: tuple[int, ...] | None = None
    b_src_access_order: tuple[int, ...] | None = None
    b_src_vector_dim: int | None = None
    b_src_scalar_per_vector: int | None = None
    b_dst_scalar_per_vector: int | None = None
    b_lds_extra: int | None = None
    c_shuffle_m_xdl: int | None = None
    c_shuffle_n_xdl: int | None = None
    c_cluster_lengths: tuple[int, ...] | None = None
    c_scalar_per_vector: int | None = None
    num_groups_to_merge: int | None = None
    transpose_src_scalar_per_vector: int | None = None
    transpose_dst_scalar_per_vector: int | None = None
    specialization: str | None = None
    pipeline: str | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.k0_per_block and self.k1 and self.k_step != self.k0_per_block * self.k1:
            raise TileError(
                f"tile k_per_block ({self.k_step}) must be k0_per_block x k1 ({self.k0_per_block} x {self.k1})"
            )
        if self.block_size:
            _quotient(self.block_size, _RDNA_WAVE, "block_size", "wave size")
        m_waves, n_waves = self.waves("m"), self.waves("n")
        if m_waves and n_waves and self.block_size not in (None, threads := m_waves * n_waves * CK_WAVE, threads // 2):
            raise TileError(
                f"tile block_size={self.block_size} must be {threads}, or {threads // 2} for WMMA: with "
                f"{m_waves}x{n_waves} waves of {CK_WAVE}, it implies {threads} threads and declares {self.block_size}, "
                "so change block_size, m_xdl_per_wave or n_xdl_per_wave"
            )
        self._check_copy("a", self.m_per_block)
        self._check_copy("b", self.n_per_block)
        self._check_store()

    @property
    def k_step(self) -> int | None:
        return self.k_per_block or (self.k0_per_block and self.k0_per_block * (self.k1 or 8))

    def waves(self, axis: str) -> int | None:
        """CK's waves along "m" or "n", if the given fields settle it."""
        block, xdl, repeats = (getattr(self, f"{axis}_{name}") for name in ("per_block", "per_xdl", "xdl_per_wave"))
        instructions = _quotient(block, xdl, f"{axis}_per_block", f"{axis}_per_xdl")
        return _quotient(instructions, repeats, f"{axis}_per_block / {axis}_per_xdl", f"{axis}_xdl_per_wave")

    def _check_cluster(self, name: str, extents: tuple[int | None, ...]) -> list[int | None]:
        """The slice of each thread, for a cluster of threads that covers `extents`."""
        lengths = getattr(self, name)
        if len(lengths) != len(extents):
            raise TileError(f"tile {name}={lengths} must have {len(extents)} entries")
        if self.block_size and math.prod(lengths) > self.block_size:
            raise TileError(f"tile {name}={lengths} needs more threads than block_size={self.block_size}")
        return [_quotient(extent, length, "its axis of the tile", name) for extent, length in zip(extents, lengths)]

    def _check_copy(self, side: str, rows: int | None) -> None:
        k1 = getattr(self, f"{side}k1") or self.k1
        k0 = _quotient(self.k_step, k1, "k_per_block", f"{side}k1")
        for name in (f"{side}_cluster_order", f"{side}_src_access_order"):
            order = getattr(self, name)
            if order is not None and sorted(order) != list(range(len(order))):
                raise TileError(f"tile {name}={order} must be a permutation of its axes")
        lengths, axis = getattr(self, f"{side}_cluster_lengths"), getattr(self, f"{side}_src_vector_dim")
        if lengths is None:
            return
        slices = self._check_cluster(f"{side}_cluster_lengths", (1,) * (len(lengths) == 4) + (k0, rows, k1))
        if axis is not None and axis >= len(slices):
            raise TileError(f"tile {side}_src_vector_dim={axis} must be an axis of {side}_cluster_lengths={lengths}")
        for name, along in ((f"{side}_src_scalar_per_vector", axis), (f"{side}_dst_scalar_per_vector", -1)):
            if along is not None and not self.direct_load:  # A direct load's slices and widths are unrelated.
                _quotient(slices[along], getattr(self, name), "each thread's slice", name)

    def _check_store(self) -> None:
        extents = []
        for axis in "mn":
            shuffle, repeats = getattr(self, f"c_shuffle_{axis}_xdl"), getattr(self, f"{axis}_xdl_per_wave")
            passes = _quotient(repeats, shuffle, f"{axis}_xdl_per_wave", f"c_shuffle_{axis}_xdl")
            block = getattr(self, f"{axis}_per_block")
            extents += [1, block // passes if block and passes else None]
        if self.c_cluster_lengths is not None:
            columns = self._check_cluster("c_cluster_lengths", tuple(extents))[-1]
            _quotient(columns, self.c_scalar_per_vector, "each thread's slice", "c_scalar_per_vector")


@dataclass(frozen=True, kw_only=True)
class ReduceShape:
    """Each shape is a (kept, reduced) pair."""

    block_warps: tuple[int, ...] | None = None
    block_tile: tuple[int, ...] | None = None
    warp_tile: tuple[int, ...] | None = None
    thread_tile: tuple[int, ...] | None = None
    blocks_per_cu: int | None = None


@dataclass(frozen=True, kw_only=True, repr=False)
class ReduceTile(_Fields, ReduceShape):
    """CK's Reduce2dShape."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, value in self.given().items():
            if isinstance(value, tuple) and len(value) != 2:
                raise TileError(f"tile {name}={value} must be a (kept, reduced) pair")
        unknown = (None, None)
        for warps, block, warp, thread in zip(
            self.block_warps or unknown,
            self.block_tile or unknown,
            self.warp_tile or unknown,
            self.thread_tile or unknown,
        ):
            _quotient(warp, thread, "warp_tile", "thread_tile")
            _quotient(block, (warps or 1) * (warp or thread or 1), "block_tile", "block_warps x warp_tile")
