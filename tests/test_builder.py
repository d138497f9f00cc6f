import json
from dataclasses import fields, replace
from pathlib import Path

import pytest

import ckiree as ck
from ckiree.builder import Algorithm, ConvSignature, Description, Store, ThreadBlock, Transfer, WarpGemm
from ckiree.tools.examples import TILES

COPY = Transfer(
    cluster_lengths=(1, 128, 2), cluster_order=(0, 1, 2), src_access_order=(0, 1, 2), src_vector_dim=2,
    src_scalar_per_vector=2, dst_scalar_per_vector=2, lds_extra=0,
)  # fmt: skip
CK_TEST = Algorithm(
    thread_block=ThreadBlock(block_size=256, m_per_block=256, n_per_block=256, k_per_block=32),
    warp_gemm=WarpGemm(ak1=8, bk1=8, m_per_xdl=16, n_per_xdl=16, m_xdl_per_wave=4, n_xdl_per_wave=4),
    a=COPY,
    b=COPY,
    c=Store(shuffle_m_xdl=1, shuffle_n_xdl=1, cluster_lengths=(1, 32, 1, 8), scalar_per_vector=2),
    pipeline="v4",
    scheduler="Intrawave",
)
COPY_LINES = """\
      │  ├─ Tile dimensions: 4×256×8
      │  ├─ The innermost K subdimension size: 8
      │  ├─ Thread cluster lengths: 1×128×2
      │  ├─ Spatial thread distribution over the data tile: 0×1×2
      │  ├─ The order of accessing data tile axes: 0×1×2
      │  ├─ Vectorized memory access axis index (with contiguous memory): 2
      │  ├─ Vector access (GMEM read) instruction size: 2
      │  ├─ Vector access (LDS write) instruction size: 2
      │  └─ LDS data layout padding (to prevent bank conflicts): 0"""
TREE = f"""\
2D Forward Convolution Kernel
├─ Signature
│  ├─ Tensor Type: FP16
│  ├─ Memory Layout: GNHWC_GKYXC_GNHWK
│  ├─ Input elementwise operation: PASS_THROUGH
│  ├─ Weights elementwise operation: PASS_THROUGH
│  └─ Output elementwise operation: PASS_THROUGH
└─ Algorithm
   ├─ Thread block size: 256
   ├─ Data tile size: 256×256×32
   ├─ Gemm padding: DEFAULT
   ├─ Convolution specialization: DEFAULT
   ├─ Pipeline version: V4
   ├─ Pipeline scheduler: INTRAWAVE
   ├─ Warp Gemm parameters:
   │  ├─ subtile size: 16×16
   │  └─ Number of warp gemm iterations: 8×8
   └─ Memory access:
      ├─ A Tile transfer:
{COPY_LINES}
      ├─ B Tile transfer:
{COPY_LINES}
      └─ C Tile transfer:
         ├─ Data shuffle (number of gemm instructions per iteration): 1×1
         ├─ Spatial thread distribution used to store data: 1×32×1×8
         └─ Vector access (GMEM write) instruction size: 2"""
FORWARD = ConvSignature(spatial_dim=2, layout="GNHWC", data_type="fp16")


def test_the_tree_of_a_valid_instance():
    mended = replace(CK_TEST, warp_gemm=replace(CK_TEST.warp_gemm, m_xdl_per_wave=8, n_xdl_per_wave=8))
    assert Description(FORWARD, mended).detailed() == TREE


def test_the_instance_of_cks_test_is_described_with_its_fault():
    description = Description(FORWARD, CK_TEST)
    assert "implies 1024 threads and declares 256" in description.fault()
    assert description.detailed().endswith(f"instruction size: 2\n└─ Invalid: {description.fault()}")


@pytest.mark.parametrize(
    ("problem", "brief", "lines"),
    [
        (
            ck.Conv(direction="bwd_data", dy=(1, 4, 6), w=(4, 2, 3), input_size=8, layout="NCW", beta=1, dtype="bf16"),
            "1D Backward Data convolution",
            ["Tensor Type: BF16", "Memory Layout: NGCW_GKCX_NGKW", "Output elementwise operation: BILINEAR"],
        ),
        (
            ck.Conv(x=(1, 4, 4, 4, 8), dy=(1, 4, 4, 4, 8), filter_size=1),
            "3D Backward Weight convolution",
            ["Memory Layout: NDHWGC_GKZYXC_NDHWGK", "Data tile size: 128×128×32"],
        ),
        (
            ck.GroupedGemm(a=(8, 8), b=ck.ArrayType((2, 8, 8), order="column"), offsets=(2,), activation="relu"),
            "Ragged M grouped GEMM",
            ["Memory Layout: ROW_COLUMN_ROW", "Output elementwise operation: RELU", "Tile dimensions: 4×128×8"],
        ),
        (
            ck.Reduce(x=(2, 3, 4), axis=(0, 2), op="absmax"),
            "3D absmax reduction",
            ["Reduced axes: 0, 2", "Reduce operation: AMAX", "Warp tile size: 32×128"],
        ),
    ],
)
def test_problems(problem, brief, lines):
    description = Description.of(problem, TILES[problem.kind])
    assert (description.brief(), description.algorithm.tile()) == (brief, TILES[problem.kind])
    assert set(lines) <= {line.lstrip("│├└─ ") for line in description.detailed().splitlines()}


def test_every_catalogued_tile_survives_the_grouping():
    names = {field.name for field in fields(ck.Tile)}
    columns, *rows = json.loads((Path(__file__).parent / "data/tile_instances.json").read_text())
    for row in rows:
        given = {name: value for name, value in zip(columns, row) if name in names}
        assert Algorithm.of(given).tile() == ck.Tile(**given)


def test_values_of_the_wrong_type_are_described_and_wrong_names_are_refused():
    problem = ck.GroupedGemm(a=[(8, 8)], b=[(8, 8)])
    assert "Data tile size: wide×auto×auto" in Description.of(problem, {"m_per_block": "wide", "k1": 0}).detailed()
    with pytest.raises(ck.TileError, match="no field 'm'"):
        Description.of(problem, {"m": 1})
    with pytest.raises(ck.ArgumentError, match="spatial_dim=3"):
        ConvSignature(spatial_dim=3, layout="NHWC")


def test_an_algorithm_holds_every_field_of_a_tile():
    assert Algorithm.of(dict.fromkeys(vars(ck.Tile()))) == Algorithm()
    assert Algorithm.of({"direct_load": 1}).tile() == ck.Tile(direct_load=1)
