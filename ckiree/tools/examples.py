"""The problems and tiles of Composable Kernel's three examples."""

from typing import Any

from ckiree.dialects.tile import ReduceTile, Tile
from ckiree.ops import Conv, GroupedGemm, Reduce

GEMM_SHAPES = [(256 * size, 128 * size, 64 * size) for size in (1, 2, 3, 4)]
CONV_SIZES: dict[str, Any] = {
    "groups": 4,
    "batch": 1,
    "k": 128,
    "c": 256,
    "filter": (3, 3, 3),
    "input": (14, 14, 14),
    "padding": 1,
}
REDUCE_SHAPE, REDUCE_AXES = (32, 7, 7, 512), (1, 2)


def _for_a_and_b(**fields: object) -> dict[str, object]:
    return {f"{side}_{name}": value for side in "ab" for name, value in fields.items()}


TILES: dict[str, Tile | ReduceTile] = {
    GroupedGemm.kind: Tile.from_dict(
        dict(block_size=256, m_per_block=256, n_per_block=128, k0_per_block=4, k1=8, m_per_xdl=32, n_per_xdl=32)
        | dict(m_xdl_per_wave=4, n_xdl_per_wave=2, num_prefetch=1, specialization="Default", c_scalar_per_vector=1)
        | _for_a_and_b(cluster_lengths=(4, 64, 1), cluster_order=(1, 0, 2), src_access_order=(1, 0, 2))
        | _for_a_and_b(src_vector_dim=2, src_scalar_per_vector=8, dst_scalar_per_vector=8, lds_extra=1)
    ),
    Conv.kind: Tile.from_dict(
        dict(block_size=256, m_per_block=128, n_per_block=128, k0_per_block=4, k1=8, m_per_xdl=32, n_per_xdl=32)
        | dict(m_xdl_per_wave=2, n_xdl_per_wave=2, c_shuffle_m_xdl=1, c_shuffle_n_xdl=1)
        | dict(c_cluster_lengths=(1, 32, 1, 4), c_scalar_per_vector=8)
        | _for_a_and_b(cluster_lengths=(1, 4, 16, 4), cluster_order=(0, 3, 1, 2), src_access_order=(0, 2, 1, 3))
        | _for_a_and_b(src_vector_dim=2, src_scalar_per_vector=8, dst_scalar_per_vector=2, lds_extra=1)
    ),
    Reduce.kind: ReduceTile(block_warps=(4, 1), block_tile=(128, 128), warp_tile=(32, 128), thread_tile=(8, 8)),
}
