import pytest

import ckiree as ck
from ckiree.tools import examples
from ckiree.tools.problems import conv_problem
from tests.lowering.running import data, verify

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


def test_whole_numbers_as_a_table_saves_them():
    assert ck.Tile(block_size=256.0, a_cluster_order=["1", 0.0]) == ck.Tile(block_size=256, a_cluster_order=(1, 0))
    with pytest.raises(ck.TileError, match="holds 256.5"):
        ck.Tile(block_size=256.5)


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


V3 = "BlkGemmPipelineScheduler: Interwave, BlkGemmPipelineVersion: v6"
SEQ = "Seq(4,16,1),Seq(2,0,1),Seq(1,0,2),1,2,4,false"
PRINTED = f"64,32,64,32,8,16,16,2,4,{SEQ},{SEQ},1,1,Seq(1,8,1,8),1,Intrawave,v2"
WMMA = "S<4, 32, 1>, S<1, 0, 2>, S<1, 0, 2>, 2, 8, 8, 1"
TEXTS = {
    f"ConvBwdWeightTwoStage_Xdl_CShuffle<2,NHWGC,Default,{PRINTED},4,fp16,fp16,1,2>+16": (
        "k_per_block=32 num_groups_to_merge=4 transpose_dst_scalar_per_vector=2 pipeline='v2' split_k=16"
    ),
    f"ConvBwdWeight_Xdl_CShuffleV3<2,Filter1x1Stride1Pad0,{PRINTED},bf16,bf16,1,2>+-1": (
        "direct_load=1 num_groups_to_merge=2 specialization='Filter1x1Stride1Pad0' split_k=None"
    ),
    f"ConvBwdDataMultipleD_Xdl_CShuffle<2,EmptyTuple,Default,1,0,2,{PRINTED.replace(',8,16', ',8,4,16')},1,1>": (
        "num_prefetch=2 block_size=64 bk1=4 scheduler='Intrawave'"
    ),
    f"ConvBwdWeightTwoStage_Xdl_CShuffle<64, 16, 64, 32, Default, 8, 1, 4, 4, 4, 4, 4, 1, 1, 1, {V3}, 4>, SplitK 8": (
        "k_per_block=32 m_per_xdl=16 num_groups_to_merge=4 pipeline='v6' scheduler='Interwave' split_k=8"
    ),
    "ConvBwdWeight_Explicit_Xdl<DeviceBatchedGemmXdlUniversal<MNPadding, CRR> BlkSize: 128, BlkTile: 32x64x64, "
    f"WaveTile: 16x16, WaveMap: 2x2, VmemReadVec: 2x8, {V3}, BlkGemmPipelinePrefetchStages: 3>+4": (
        "n_per_block=64 b_src_scalar_per_vector=8 num_prefetch=3 specialization=None pipeline='v6' split_k=4"
    ),
    "ConvBwdWeight_Wmma_CShuffleV3<32, 32, 16, 64, Default, 8, 2, 1, 4, 8, 4, 8, 1, 1, 2, 1, 2>": (
        "block_size=32 k_per_block=64 n_per_xdl=16 transpose_dst_scalar_per_vector=2"
    ),
    "ConvFwdMultipleD_Wmma_CShuffle<64, 32, 16, 64, OddC, 8, 16, 16, 1, 1> AEnableLds: 1, BEnableLds: 1, "
    "ABlockTransferSrcScalarPerVector: 4, BBlockTransferSrcScalarPerVector: 2": (
        "k1=8 a_src_scalar_per_vector=4 b_src_scalar_per_vector=2 specialization='OddC'"
    ),
    f"ConvFwdMultipleABD_Xdl_CShuffle_V3_DirectLoad<64, 32, 32, 64, Default, 16, 16, 2, 2, 8, 8, 4, 1, 1, {V3}>": (
        "direct_load=1 c_scalar_per_vector=4"
    ),
    f"GemmMultipleDXdlCShuffleTileLoop<R,C,R,64, 32, 32, 64, 8, 4, 16, 16, 2, 2, 8, 4, 1, 1, MNKPadding, {V3}>": (
        "bk1=4 specialization='MNKPadding'"
    ),
    f"ConvFwd_Xdl<Spec, GemmMNKPadding, 1, {PRINTED}>": "specialization=None num_prefetch=1",
    f"ConvBwdData_Wmma_CShuffle<128, 64, 64, 4, 8, 16, 16, 2, 2, {WMMA}, {WMMA}, 1, 1, S<1, 32, 1, 4>, S<4, 1>>": (
        "k0_per_block=4 k_per_block=None c_scalar_per_vector=4"
    ),
}
TEXTS = {f"DeviceGrouped{text}": fields for text, fields in TEXTS.items()} | {
    "GroupedConvolutionForwardKernel<2,Default,NHWGC,GKYXC,EmptyTuple,NHWGK,8,4,2,1,0,0,128,64,32,2,1,1,32,32,16,"
    "fp16,fp16,COMPUTE_V6,Intrawave,0,1,fp32,fp16,EmptyTuple,PassThrough>": (
        "block_size=128 m_xdl_per_wave=2 n_xdl_per_wave=2 k_per_block=32 c_scalar_per_vector=2 pipeline='v6'"
    ),
    "TileGemmShape<ck_tile::sequence<128, 256, 64>, sequence<2, 2, 1>, sequence<16, 16, 32>>": (
        "block_size=256 n_xdl_per_wave=8"
    ),
}


@pytest.mark.parametrize("text", TEXTS, ids=range(len(TEXTS)))
def test_what_ck_and_miopen_print(text):
    tile, names = ck.Tile.parse(text), [each.partition("=")[0] for each in TEXTS[text].split()]
    assert " ".join(f"{name}={getattr(tile, name)!r}" for name in names) == TEXTS[text]


def test_a_wmma_tile_is_honoured_on_rdna():
    tile = ck.Tile.parse(
        "DeviceGroupedConvBwdWeight_Wmma_CShuffleV3<96, 48, 32, 32, Default, 8, 1, 2, 1, 8, 1, 8, 1, 1, 1>"
    )
    problem = conv_problem(direction="bwd_weight", groups=1, batch=1, k=50, c=5, filter=(3, 3), input=(7, 7))
    notes = verify(problem, "gfx1201", tile).manifest.tile_notes
    assert {notes[name] for name in ("block_size", "m_per_xdl", "m_xdl_per_wave", "n_xdl_per_wave")} == {"honoured"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (GEMM + GEMM, "12 sequences"),
        (GEMM.replace("4, 8, 32", "32"), "7 numbers come before"),
        (GEMM.replace(", 7, 1, 1", ""), "stop before c_scalar_per_vector"),
        (GEMM.replace("7, 1, 1", "7, 1, 1, 1"), "2 numbers follow"),
        (GEMM.replace("2, 8, 8", "2, Width, 8"), "a_src_scalar_per_vector holds 'Width'"),
        (GEMM.replace("256 /*", "512 /*"), "block_size=512"),
        ("DeviceGroupedConvBwdWeight_Dl<256, 128, 128, 16, Default, 1>", "BwdWeight_Dl is none"),
        ("DeviceGroupedGemmXdl<256, 256, 128, 4, 8, 32, 32, 4>", "9 fields that are numbers, and this one has 8"),
        ("DeviceGroupedGemmXdl<256, 256, 128, 4, 8, 32, 32, 4, 2, Fast>", "'Fast' in DeviceGroupedGemmXdl"),
        (" " * 20_001, "the most is 20000"),
    ],
    ids=range(10),
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(ck.TileError, match=words):
        ck.Tile.parse(text)


def test_miopens_suffix_splits_k():
    tile = "DeviceGroupedConvBwdWeight_Xdl_CShuffle<64, 32, 32, 4, Default, 8, 1, 1, 1, 4, 1, 4, 1, 1, 1>+3"
    problem = conv_problem(direction="bwd_weight", groups=1, batch=2, k=8, c=4, filter=(1, 1), input=(9, 9))
    assert verify(problem, "gfx1201", ck.Tile.parse(tile)).manifest.tile_notes["split_k"] == "honoured"
