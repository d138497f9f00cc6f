import json

import numpy as np
import pytest

import ckiree as ck
from ckiree.tools import examples, running
from ckiree.tools.cli.flag_problems import problem_of
from ckiree.tools.problems import moved_bytes
from ckiree.tools.reading import read_array, read_tile, write_array

SMALL_CONV = "--groups 2 --batch 2 -k 4 -c 3 --input-size 7x6"


def test_the_default_problems_are_cks():
    gemm, conv, reduce = (problem_of(op, {}) for op in ("grouped-gemm", "conv-bwd-weight", "reduce"))
    assert (gemm.flops, moved_bytes(gemm)) == (419_430_400, 3_440_640)
    assert (conv.flops, moved_bytes(conv), conv.layout) == (19_421_724_672, 15_507_456, "GNDHWC")
    assert moved_bytes(reduce) == 1_638_400


@pytest.mark.sampled(2)
@pytest.mark.parametrize("tile", ["", "--tile ck"])
def test_the_main_job(ckiree, tile):
    output = ckiree(f"run {tile}")
    assert output.count("valid:y") == output.count("Perf: ") == 3


@pytest.mark.parametrize(
    "line",
    [
        "grouped-gemm --mnk 5,6,7 --mnk 9x4x3 --groups 3 --a-layout column --bias --activation gelu --beta 2",
        "grouped-gemm --form ragged_m --mnk 30,16,16 --tokens 9 --dtype fp8 --b-dtype bf8 --scales row",
        "grouped-gemm --form ragged_k --mnk 8,8,50 --dtype f32 --compute-dtype tf32 --split-k 2",
        f"conv-fwd {SMALL_CONV} --layout NCHW --stride 2,1 --padding 0 --padding-after 1,2 --bias --dtype int8",
        f"conv-bwd-data {SMALL_CONV} --dilation 2 --filter-size 2,3 --compute-dtype fp8,bf8",
        f"conv-bwd-weight {SMALL_CONV} --dtype bf16 --out-dtype f32 --alpha 0.5",
        "reduce --shape 5,6,7 --axis -1,0 --order 2,0,1 --op min --indices --nan skip --keepdims",
        "reduce --shape 8,70 --axis 1 --emulate --target gfx942",
        "grouped-gemm --mnk 8,8,8 --mnk 3,16,8 --emulate",
    ],
)
def test_problem_flags(ckiree, line):
    assert json.loads(ckiree(f"run {line} --json"))["valid"]


def test_a_wrong_result_fails(ckiree, monkeypatch):
    monkeypatch.setattr(running, "mismatch", lambda *arguments, out: "planted")
    assert "reduce: planted" in ckiree("run reduce --shape 8", status=1)


def test_compile_describe_and_run_an_artifact(ckiree):
    ckiree("compile reduce --shape 2,3 --axis 1 --dtype bf16 -o k.vmfb")
    assert "x: bfloat16 [2, 3]" in ckiree("describe k.vmfb")
    assert "valid:y" in ckiree("run k.vmfb")
    np.save("x.npy", np.arange(6).reshape(2, 3).astype("bfloat16"))
    ckiree("run k.vmfb --input x.npy --output y.npy")
    assert np.load("y.npy").view("bfloat16").tolist() == [3, 12]
    np.save("x.npy", np.ones((2, 3), np.float16))
    assert "x is float16" in ckiree("run k.vmfb --input x.npy", status=2)


def test_a_list_artifact_takes_files_for_each_group(ckiree):
    ckiree("compile grouped-gemm --mnk 3,3,3 --dtype f32 -o k.vmfb")
    for name, shape in {"a0": (1, 2), "a1": (1, 5), "b0": (2, 1), "b1": (5, 2)}.items():
        np.save(name, np.ones(shape, np.float32))
    ckiree("run k.vmfb --input a0.npy --input a1.npy --input b0.npy --input b1.npy --output c0.npy --output c1.npy")
    assert (np.load("c0.npy").tolist(), np.load("c1.npy").tolist()) == ([[2]], [[5, 5]])


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "int8"])
def test_arrays_survive_a_file(tmp_path, dtype):
    array = np.array([[1, -2], [3, 4]]).astype(dtype).T
    for write in (np.save, write_array):
        write(tmp_path / "x.npy", array)
        assert read_array(tmp_path / "x.npy", dtype).tolist() == array.tolist()


def test_each_stage_and_a_linalg_file(ckiree):
    ckiree("compile reduce --tile ck --emit linalg -o reduce.mlir")
    assert "hal.executable.source" in ckiree("compile reduce.mlir --target gfx942 --emit lowered")
    assert ".target sm_90a" in ckiree("compile reduce.mlir --target h100 --emit asm")
    assert "thread_tile = [8, 8]: honoured" in ckiree("describe reduce.mlir --target gfx942")


def test_type_strings_and_catalogue_entries(tmp_path):
    gemm = problem_of("grouped-gemm", {})
    for kind, text in {
        "grouped_gemm": "Perf: 1 ms, DeviceGroupedGemmXdl<256, 256, 128, 4, 8, 32, 32, 4, 2>",
        "conv": "DeviceGroupedConvBwdWeight_Xdl_CShuffle<256, 128, 128, 4, Default, 8, 2, 2, 8, 2, 8, 2, 1, 1, 8>",
    }.items():
        fields = read_tile(text, gemm).given()
        assert fields.items() <= (examples.TILES[kind].given() | {"specialization": "Default"}).items()
    v3 = (
        "DeviceGroupedConvFwdMultipleABD_Xdl_CShuffle_V3<256, 128, 128, 32, Default, 32, 32, 2, 2, 8, 8, 8, 1, 1, "
        "BlkGemmPipelineScheduler: Intrawave, BlkGemmPipelineVersion: v4>"
    )
    assert (read_tile(v3, gemm).scheduler, read_tile(v3, gemm).pipeline) == ("Intrawave", "v4")
    entry = {"op": "grouped_gemm", "family": "xdl", "layouts": ["mk_nk_mn"], "variants": [], "block_size": 256}
    (tmp_path / "tile.json").write_text(json.dumps(entry), encoding="utf-16")
    assert read_tile(str(tmp_path / "tile.json"), gemm) == ck.Tile(block_size=256)


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("run gemm", 2, "neither a .mlir file nor an OP"),
        ("run --dtype f32", 2, "name an OP"),
        ("run reduce --stride 2", 2, "--stride does not apply to reduce"),
        ("run reduce --shape 3,a", 2, "--shape"),
        ("run reduce --dtype f17", 2, "f17"),
        ("run reduce --target sm_7", 2, "unknown target 'sm_7'"),
        ("run reduce --emulate --target cpu", 2, "emulator"),
        ("run reduce --tile bad.mlir", 2, "not JSON"),
        ("run reduce --tile DeviceGroupedGemmXdl<256,256,128,4,8,32,32,4,2>", 2, "takes a ReduceTile"),
        ("run grouped-gemm --tile DeviceGroupedGemmXdl<64,256,128,4,8,32,32,4,2>", 2, "block_size=64"),
        ("run grouped-gemm --tile DeviceGroupedGemmXdl<256>", 2, "has 9 fields"),
        ("run grouped-gemm --mnk 1,2", 2, "M, N and K"),
        ("run conv-fwd --stride 1,2", 2, "--stride has 2 numbers"),
        ("run conv-fwd --layout NHWC", 2, "NDHWC"),
        ("run absent.vmfb", 2, "cannot read absent.vmfb"),
        ("compile reduce", 2, "-o FILE"),
        ("compile reduce --emit linalg -o absent/k.mlir", 2, "cannot write absent/k.mlir"),
        ("compile bad.mlir -o k.vmfb", 1, "not valid MLIR at line 1"),
        ("bench bad.mlir", 2, "not JSON"),
        ("bench --only nothing", 2, "no case"),
    ],
)
def test_a_mistake_is_one_line(ckiree, tmp_path, line, status, words):
    (tmp_path / "bad.mlir").write_text("func.func @main(")
    assert words in ckiree(line, status=status)


def test_describe_draws_the_tree_of_a_tile_that_it_refuses(command):
    code, out, err = command("describe conv-fwd --tile", "DeviceGroupedGemmXdl<256, 256, 256, 4, 8, 16, 16, 4, 4>")
    assert out.startswith("3D Forward Convolution Kernel\n") and "implies 1024 threads" in out
    assert (code, err.count("\n")) == (2, 1)
