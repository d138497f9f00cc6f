"""What the portable GPU GEMM has for each of CK's fields: a value, or a sentence on what it does instead."""

from typing import Any

from ckiree.dialects.tile import Tile
from ckiree.lowering.kernel.panel import Panel
from ckiree.lowering.kernel.sides import Side
from ckiree.lowering.schedules.tiled.kernel import TiledKernel
from ckiree.lowering.schedules.tiled.transfers import Transfer, last_three

_SWIZZLED = "shared memory is XOR-swizzled in 16-byte vectors, with no padding"
_IN_TURN = "consecutive threads {} consecutive vectors of the contiguous axis"


def account(kernel: TiledKernel, tile: Tile) -> dict[str, Any]:
    schedule, engine, (rows, columns) = kernel.schedule, kernel.engine, kernel.shuffle
    pipeline = f"copies run ahead through {schedule.stages} shared-memory stages"
    fields: dict[str, Any] = {
        "block_size": kernel.threads,
        "m_per_block": schedule.rows,
        "n_per_block": schedule.columns,
        "k_per_block": schedule.depth,
        "k0_per_block": tile.k0_per_block,
        "m_per_xdl": engine.rows,
        "n_per_xdl": engine.columns,
        "m_xdl_per_wave": schedule.rows // schedule.teams_m // engine.rows,
        "n_xdl_per_wave": schedule.columns // schedule.teams_n // engine.columns,
        "split_k": schedule.splits,
        "num_prefetch": kernel.prefetch,
        "direct_load": _direct_load(kernel, tile),
        "c_shuffle_m_xdl": rows // schedule.teams_m // engine.rows,
        "c_shuffle_n_xdl": columns // schedule.teams_n // engine.columns,
        "c_cluster_lengths": tile.c_cluster_lengths if kernel.store_cluster else _IN_TURN.format("store"),
        "c_scalar_per_vector": kernel.results.lanes,
        "num_groups_to_merge": 1,
        # CK's padding is a mask too: it allocates nothing.
        "specialization": "every edge is masked" if tile.specialization == "Default" else tile.specialization,
        **dict.fromkeys(("pipeline", "scheduler"), pipeline + " and one in registers" * kernel.holds_a_step),
        **dict.fromkeys(
            ("transpose_src_scalar_per_vector", "transpose_dst_scalar_per_vector"), "operands are read in place"
        ),
    }
    for name, side, panel, transfer in zip("ab", kernel.sides, kernel.panels, kernel.transfers):
        fields |= _operand(tile, name, side, panel, transfer)
    return fields | {"k1": fields["bk1" if fields["ak1"] == tile.k1 else "ak1"]}


def _direct_load(kernel: TiledKernel, tile: Tile) -> int | str | None:
    if kernel.loads_directly:
        return tile.direct_load
    copies = list(map(kernel.is_async, kernel.sides, kernel.panels))
    if all(copies):
        return tile.direct_load or "cp.async copies past the registers"
    if any(copies):
        return "one operand passes through registers, and cp.async copies the other"
    return tile.direct_load and "the operands pass through registers"


def _operand(tile: Tile, name: str, side: Side, panel: Panel, transfer: Transfer | None) -> dict[str, Any]:
    lengths, cluster = getattr(tile, f"{name}_cluster_lengths"), transfer and transfer.cluster
    axes = len(lengths or (0, 0, 0))
    fields: dict[str, Any] = {
        "src_vector_dim": axes - 1 if side.k_major else axes - 2,
        "src_scalar_per_vector": side.lanes,
        "dst_scalar_per_vector": min(side.lanes, panel.widest) if side.k_major == panel.k_major else 1,
        "lds_extra": _SWIZZLED if getattr(tile, f"{name}_lds_extra") else 0,
        **dict.fromkeys(("cluster_lengths", "cluster_order", "src_access_order"), _IN_TURN.format("copy")),
    }
    if transfer:
        fields |= {"dst_scalar_per_vector": transfer.store_width, "lds_extra": transfer.panel.extra}
    if cluster:
        fields["cluster_lengths"] = lengths
        for field in ("cluster_order", "src_access_order"):
            order = getattr(tile, f"{name}_{field}") or ()
            fields[field] = order if len(order) >= 3 else last_three(order)
    k1 = transfer.panel.k1 if transfer else _SWIZZLED
    return {f"{name}_{field}": value for field, value in fields.items()} | {f"{name}k1": k1}
