import pytest

import ckiree as ck
from ckiree.tools import examples
from tests.lowering.running import data

COPY = "S<4, 64, 1>, S<1, 0, 2>, S<1, 0, 2>, 2, 8, 8, true"
GEMM = f"""using Instance = ck::tensor_operation::device::DeviceGroupedGemmXdl
    // | type, type | S<1, 2> |
    <F16, F16, F16, F32, Row, Col, Row, Pass, Pass, Pass, GemmDefault,
     256 /* threads */, 256, 128, 4, 8, 32, 32, 4, 2, {COPY}, {COPY}, 7, 1, 1>;"""
SIDE = "cluster_lengths cluster_order src_access_order src_vector_dim src_scalar_per_vector dst_scalar_per_vector"
# Every field that is a number or a sequence, in the order of CK's templates.
ORDER = [
    *["num_prefetch", "block_size", "m_per_block", "n_per_block", "k_per_block", "k0_per_block", "k1", "ak1", "bk1"],
    *["m_per_xdl", "n_per_xdl", "m_xdl_per_wave", "n_xdl_per_wave"],
    *(f"{side}_{name}" for side in "ab" for name in [*SIDE.split(), "lds_extra"]),
    *["c_shuffle_m_xdl", "c_shuffle_n_xdl", "c_cluster_lengths", "c_scalar_per_vector", "num_groups_to_merge"],
    *["transpose_src_scalar_per_vector", "transpose_dst_scalar_per_vector"],
]


def test_the_examples_as_they_stand_in_source(ckiree):
    assert ck.Tile.parse(GEMM) == examples.TILES["grouped_gemm"]
    shape = "Reduce2dShape<ck_tile::sequence<4, 1>, sequence<128, 128>, sequence<32, 128>, sequence<8, 8>>"
    assert ck.ReduceTile.parse(shape) == examples.TILES["reduce"]
    assert "valid:y" in ckiree("run reduce --tile", shape)


def test_every_instance_of_the_catalogue():
    columns, *rows = data("tile_instances")
    entries = [dict(zip(columns, row)) for row in rows]
    for entry in entries:
        fields = {name: entry[name] for name in ORDER if entry[name] is not None}
        words = [f"S<{str(value)[1:-1]}>" if isinstance(value, list) else str(value) for value in fields.values()]
        assert ck.Tile.parse(f"Device<2, F16, ck::Tuple<>, Spec, {', '.join(words)}, F16>,") == ck.Tile(**fields)
    assert len(entries) == 169


@pytest.mark.parametrize(
    ("before", "after", "named"),
    [
        ("GemmMNKPadding", "PipelineVersion::v2, LoopScheduler::Default", ("MNKPadding", "v2", "Default")),
        ("ConvFwdSpecialization::Filter1x1Pad0, GemmSpecialization::MNPadding", "F16", ("Filter1x1Pad0", None, None)),
        (
            "Spec, true",
            "BlockGemmPipelineScheduler::Intrawave, BlockGemmPipelineVersion::v4",
            (None, "v4", "Intrawave"),
        ),
    ],
)
def test_named_arguments(before, after, named):
    numbers = f"256, 256, 128, 32, 8, 8, 32, 32, 4, 2, {COPY}, {COPY}, 1, 1, S<1, 32, 1, 8>, 8"
    tile = ck.Tile.parse(f"{before}, {numbers}, {after}")
    assert (tile.specialization, tile.pipeline, tile.scheduler, tile.k_per_block) == (*named, 32)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GEMM + GEMM, "12 sequences"),
        (GEMM.replace("4, 8, 32", "32"), "7 numbers come before"),
        (GEMM.replace(", 7, 1, 1", ""), "stop before c_scalar_per_vector"),
        (GEMM.replace("7, 1, 1", "7, 1, 1, 1"), "2 numbers follow"),
        (GEMM.replace("2, 8, 8", "2, Width, 8"), "a_src_scalar_per_vector holds 'Width'"),
        (GEMM.replace("256 /*", "512 /*"), "block_size=512"),
        (" " * 20_001, "the most is 20000"),
    ],
    ids=range(7),
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(ck.TileError, match=words):
        ck.Tile.parse(text)
