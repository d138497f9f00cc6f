import json
import re

import numpy as np
import pytest

import ckiree as ck
from ckiree.tools import running
from ckiree.tools.ck import clamping, fills, profiling, tolerances
from ckiree.tools.problems import conv_problem, gemm_problem

CONV = "2  2 3 8 16  3 2  7 9  2 1  1 2  1 0  0 3"


@pytest.fixture
def asked(monkeypatch):
    """The problems that reach the runner, which runs one tiny problem in their place."""
    problems, trial = [], running.trial

    def record(problem, tile, target, **settings):
        problems.append(problem)
        return trial(ck.Reduce(x=(8,)), None, "cpu", check=None, clock=None)

    monkeypatch.setattr(running, "trial", record)
    return problems


def test_the_conv_example(command):
    status, out, err = command(f"ck conv-bwd-weight 2 2 1 {CONV}")
    assert (status, out.splitlines()) == (
        0,
        [
            "in: dim 5, lengths {2, 3, 16, 7, 9}, strides {3024, 1008, 1, 144, 16}",
            "wei: dim 5, lengths {2, 8, 16, 3, 2}, strides {768, 96, 1, 32, 16}",
            "out: dim 5, lengths {2, 3, 8, 3, 10}, strides {720, 240, 1, 80, 8}",
            "do_verification = 2",
            "GPU verification result is:correct",
        ],
    )
    ms, tflops = map(float, re.match(r"Perf: (\S+) ms, (\S+) TFlops, \S+ GB/s\nDeviceOp: ckiree<", err).groups())
    assert ms * tflops * 1e9 == pytest.approx(2 * 2 * 3 * 8 * 16 * 30 * 6, rel=1e-4)
    assert command(f"ck conv-bwd-weight 1 1 0 {CONV}")[::2] == (0, "")
    assert command(f"ck conv-bwd-weight 0 1 0 {CONV}")[2].startswith("Perf: 0 ms")


def test_the_gemm_example(ckiree):
    lines = ckiree("ck grouped-gemm 1 2 1").splitlines()
    assert lines[0] == (
        "gemm[0] a_m_k: dim 2, lengths {256, 64}, strides {64, 1} b_k_n: dim 2, lengths {64, 128}, strides {1, 64} "
        "c_m_n: dim 2, lengths {256, 128}, strides {128, 1}"
    )
    assert len(lines) == 5 and lines[4].startswith("Perf: ")
    assert "overflows float16" in ckiree("ck grouped-gemm 1 3 0", status=1)


def test_the_reduce_example(ckiree, tmp_path, monkeypatch):
    line = "ck reduce -n=2 -h=3 -w=5 -c=12 -repeat=2 -json=1"
    assert ckiree(line).splitlines()[2:] == ["valid:y", "Results written to reduce.json successfully"]
    dump = json.loads((tmp_path / "reduce.json").read_text())
    (perf,) = dump.pop("perf")
    assert dump == {"name": "reduce", "data_type": "fp16", "N": 2, "C": 12, "H": 3, "W": 5, "verification": "pass"}
    assert perf["time"] * perf["gbytes"] * 1e6 == pytest.approx(2 * 24 * (15 + 1))
    monkeypatch.setattr(tolerances, "FP16", lambda *arguments, out: "planted")
    assert "planted" in ckiree(line, "-jsonfile=a=b.json", status=1)
    assert json.loads((tmp_path / "a=b.json").read_text())["verification"] == "fail"


def test_init_methods():
    problem = gemm_problem(mnk=[(30, 20, 40)])
    (a,), (b,) = fills.pair_fill(1)(problem)
    assert np.unique(a).tolist() == list(range(-5, 5)) and b.flags.f_contiguous
    (a,), (b,) = fills.pair_fill(2)(problem)
    assert [a.min(), a.max(), b.min(), b.max()] == pytest.approx([0, 1, -0.5, 0.5], abs=0.02)
    (a,), (b,) = fills.fill(fills.index_along(0), fills.index_along(1))(problem)
    assert (a[7, 3], b[7, 3]) == (7, 3)


def test_tolerances():
    problem, x = ck.Reduce(x=(2, 1), axis=1), np.float16([[1000], [0]])
    assert tolerances.FP16(problem, np.float16([1001, 0.0009]), x) is None
    assert "[0] is 1001.5, not 1000.0" in tolerances.FP16(problem, np.float16([1001.5, 0]), x)
    assert "[1] is nan" in tolerances.FP16(problem, np.float16([1000, np.nan]), x)
    # 2^16 terms give an rtol of 2^-8, and an atol of that much of the largest value.
    conv = conv_problem(direction="bwd_weight", groups=1, batch=1, k=1, c=1, filter=[1], input=[1 << 16])
    check, operand = tolerances.by_summed_terms(conv), np.full((1, 1 << 16, 1), 0.125, np.float16)
    assert [check(conv, np.float16([[[value]]]), operand, operand) is None for value in (1032, 1033)] == [True, False]


def test_the_profiler_logs_what_it_multiplied(ckiree):
    output = ckiree("ck profiler grouped_gemm 1 2 1 1 1 1 2 3 4 -1 3 3 2 0 1").splitlines()
    a, b, c = (np.array(line.partition(": ")[2].split(","), float) for line in output[1:4])
    assert (a.reshape(4, 2).T @ b.reshape(4, 3)).ravel().tolist() == c.tolist()
    assert output[4].startswith("Best Perf: ") and output[4].endswith(", KBatch 2")


def test_the_profiler_on_a_convolution(ckiree, monkeypatch):
    line = f"ck profiler grouped_conv_fwd 1 1 0 1 2 0 1 {CONV}"
    labels = [each.partition(":")[0] for each in ckiree(line).splitlines()]
    assert labels == ["Perf", "Best configuration parameters", "name", "avg_time", "tflops", "GB/s"]
    monkeypatch.setattr(profiling, "mismatch", lambda *arguments, out: "planted")
    assert "planted" in ckiree(line, status=1)


def test_the_profiler_on_a_reduction(ckiree):
    assert "Best Perf: " in ckiree("ck profiler reduce -D 5,6,7 -R 0,2 -O 4 -I 1 --half -v 1 -o 1 3 0")
    rows = abs(np.load("dump_in.npy")).transpose(1, 0, 2).reshape(6, 35)
    assert np.load("dump_out.npy").tolist() == rows.max(axis=1).tolist()
    assert np.load("dump_indices.npy").tolist() == rows.argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        (f"grouped_conv_fwd 6 0 1 0 1 0 0 {CONV}", {"layout": "GNHWC", "out_dtype": "float8_e4m3fn"}),
        (f"grouped_conv_bwd_data 3 1 0 1 0 0 {CONV} 4", {"layout": "NHWGC", "compute_dtype": "tf32", "split_k": 4}),
        (f"grouped_conv_bwd_weight 2 1 0 1 0 0 {CONV} -1", {"layout": "GNHWC", "out_dtype": "float32"}),
        (f"grouped_conv_bwd_weight 5 4 0 1 0 0 {CONV} 1", {"layout": "NCHW", "padding": ((1, 0), (0, 3))}),
        (f"grouped_conv_fwd_tile 2 1 0 2 1 0 10 {CONV} --instance 0", {"layout": "NHWGC", "dtype": "bfloat16"}),
        (f"grouped_conv_bwd_data_tile 1 1 0 1 0 0 {CONV} 2", {"direction": "bwd_data", "split_k": 2}),
        (f"grouped_conv_bwd_weight_tile 5 2 2 1 0 0 {CONV} -1", {"direction": "bwd_weight", "layout": "NHWGC"}),
        ("grouped_gemm_fixed_nk 0 1 0 1 0 0 8 8 8 8 8 8 2", {"out_dtype": "bfloat16", "split_k": 2}),
        ("grouped_gemm_two_stage 2 0 0 1 0 0 8 8 8 8 8 8", {"dtype": "bfloat16"}),
        ("grouped_gemm_tile_loop 0 0 0 1 0 0 8 8 8 8 8 8 3 5", {"dtype": "float16", "split_k": None}),
        ("grouped_gemm_fastgelu 1 0 0 1 0 0 8 8 8 8 8 8", {"activation": "gelu"}),
        ("reduce -D 4,5 -R 1 -O 5 -S 2,-1 --int8 -C 2 1 0", {"op": "mean", "beta": -1, "out_dtype": "int8"}),
        ("reduce --inLengths 4,5 --reduceDims 0 -O 2 1 0", {"op": "min", "nan": "skip", "dtype": "float32"}),
    ],
)
def test_the_profilers_codes(ckiree, asked, line, fields):
    ckiree(f"ck profiler {line}")
    assert [{name: getattr(problem, name) for name in fields} for problem in asked] == [fields]


def test_defaults_and_sweeps(ckiree, asked):
    ckiree("ck conv-bwd-weight")
    assert asked.pop().flops == 19_421_724_672
    ckiree(f"ck profiler grouped_conv_bwd_weight 1 2 0 1 0 0 {CONV} all")
    assert [problem.split_k for problem in asked] == [1, 2, 4, 8, 16, 32, 64, 128]
    ckiree("ck profiler grouped_gemm 1 0 0 1 0 0 8 8 8 8 8 8 -1")
    assert [problem.split_k for problem in asked[8:]] == [1, 2, 4, 8, 12, 16, 20, 24, 32, 48, 64]
    ckiree("ck profiler grouped_gemm 1 0 0 1 0 0 8 8 8 8 8 8 1,2,5")
    assert [problem.split_k for problem in asked[19:]] == [1, 2, 5]


def test_the_profiler_fuses_a_bias_and_a_clamp(ckiree):
    lines = ckiree(f"ck profiler grouped_conv_fwd_bias_clamp 1 1 0 1 1 1 0 {CONV}").splitlines()
    result = np.array(lines[3].removeprefix("result: ").split(","), float)
    assert (result.min(), result.max(), lines[0][-20:]) == (0, 256, "ckiree<cpu, CpuConv>")
    problem, x = ck.Reduce(x=(3, 1), axis=1), np.float16([[-7], [5], [300]])
    results = ([0, 5, 256], [0, 0, 256], [0, 5, 300], [256, 5, 256])
    assert [not clamping.clamped_mismatch(problem, np.float16(each), x) for each in results] == [1, 0, 0, 0]


def test_ck_tiles_grouped_gemm(ckiree, tmp_path):
    line = "ck grouped-gemm -Ms=30,2 -Ns=16,8 -Ks=24,40 -stride_As=30,2 -a_layout=C -kbatch=2 -repeat=2 -json=1"
    first, _, perf, verdict, _ = ckiree(line).splitlines()
    assert first.startswith("gemm[0] a_m_k: dim 2, lengths {30, 24}, strides {1, 30}")
    assert "CpuGemm" in perf and verdict.endswith(":correct")
    assert json.loads((tmp_path / "grouped_gemm.json").read_text())["group_count"] == 2


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("conv-bwd-weight 1 1", "all three"),
        ("conv-bwd-weight 1 1 0 4 1 1 1 1", "1 to 3 spatial axes"),
        (f"conv-bwd-weight 1 1 0 {CONV} 1 1 1", "takes 17 numbers, not 20"),
        ("conv-bwd-weight 1 1 0 1 0 1 1 1 1 1 1 1 0 0", "G N K C are 0 1 1 1"),
        ("grouped-gemm 1 1", "NREPEAT"),
        ("grouped-gemm 1 1 999999999", "100000"),
        ("tile-grouped-gemm -Ms=8 -Ks=8", "give all of -Ms, -Ns and -Ks"),
        ("tile-grouped-gemm -Ms=8 -Ns=8 -Ks=8 -group_count=2", "each of the 2 groups"),
        ("profiler softmax 1 1", "lacks ckProfiler's operation 'softmax'"),
        ("reduce -prec=bf16", "only fp16"),
        ("reduce -q=1", "-q"),
        (f"profiler grouped_conv_bwd_weight 1 0 1 1 0 0 {CONV} 1", "LAYOUT"),
        (f"profiler grouped_conv_bwd_data 1 0 1 1 0 0 {CONV} many", "'many'"),
        ("profiler grouped_gemm 1 0 1 1 0 0 8,8 8 8 8 8 8", "2, 1, 1, 1, 1, 1 entries"),
        ("profiler grouped_gemm 1 0 1 1 0 0 8 16 8 8 8 16", "StrideB is 8; this layout needs at least 16"),
        ("profiler reduce -D 4,5 -R 1 -C 6 1 0", "sums in float64"),
        ("profiler reduce -D 4,5 -R 1 -S 1 1 0", "ALPHA,BETA"),
    ],
)
def test_a_mistake_is_one_line(ckiree, line, words):
    assert words in ckiree(f"ck {line}", status=2)
