import json
from pathlib import Path

import pytest

from ckiree import ArgumentError
from ckiree.runtime.devices import best_target
from ckiree.tools.bench.cases import Settings, cases
from ckiree.tools.bench.report import benchmark
from ckiree.tools.problems import function_call

SUITE = json.loads((Path(__file__).parents[2] / "benchmarks/workloads.json").read_text())
CONV = {"op": "conv", "groups": 2, "batch": 2, "k": 8, "c": 8, "padding": 1, "stride": 2}
RAGGED = {"op": "grouped_gemm", "rows": 64, "n": 32, "k": 16, "groups": 8, "dtype": "bfloat16"}
SMALL = [
    CONV | {"name": "1d", "filter": [3], "input": [9], "layout": "ck"},
    CONV | {"name": "2d", "filter": [3, 3], "input": [6, 7], "layout": "channels-first"},
    {"name": "list", "op": "grouped_gemm", "form": "list", "mnk": [[8, 16, 24], [40, 8, 8]]},
    RAGGED | {"name": "m", "form": "ragged_m"},
    RAGGED | {"name": "fp8", "form": "ragged_m", "dtype": "fp8"},
    RAGGED | {"name": "k", "form": "ragged_k"},
    RAGGED | {"name": "fused", "form": "gather_swiglu", "tokens": 16},
    {"name": "argmax", "op": "reduce", "shape": [4, 5, 6], "axes": [0, 2], "kind": "max", "indices": True},
    {"name": "norm", "op": "reduce", "shape": [4, 500], "axes": [1], "kind": "norm2", "dtype": "float32"},
]
CPU = Settings(target="cpu")


def test_the_suite_reads_and_filters():
    assert len(cases(SUITE, CPU)) == 25 * 3 + 16 + 13
    chosen = cases(SUITE, Settings(target="cpu", only=("conv_fwd/resnext_*4", "lora")))
    assert [case.label for case in chosen] == ["conv_fwd/resnext_14", "gemm_ragged/lora_rank16"]
    assert {case.problem.form for case in cases(SUITE, Settings(target="cpu", dtype="fp8"))} == {"ragged_m"}


@pytest.mark.parametrize(
    ("entry", "words"), [({"op": "reduce"}, "it has no 'shape'"), (SMALL[0] | {"strides": 2}, "unknown key 'strides'")]
)
def test_a_bad_workload_is_named(entry, words):
    with pytest.raises(ArgumentError, match=f"workload 2 .*{words}"):
        cases([SMALL[0], entry], CPU)


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("case", cases(SMALL, CPU), ids=lambda case: case.label)
def test_the_check_passes_our_result_and_fails_another(case, monkeypatch, no_earlier_calls):
    from ckiree.tools.bench.peers import peers, worst_error
    from ckiree.tools.bench.tensors import sample_tensors

    kernel, used = case.kernel("cpu"), []
    monkeypatch.setattr(kernel, "prepare", lambda arguments: used.append(1) or type(kernel).prepare(kernel, arguments))
    inputs = sample_tensors(case.problem, "cpu", "uneven")
    result = function_call(case.problem, list(inputs.values()))()
    assert used, "the function compiled another kernel than the one that the benchmark prepares"
    assert worst_error(case.problem, inputs, result) <= 1
    first = result[0] if isinstance(result, list | tuple) else result
    first[(0,) * first.ndim] += 0.5
    assert worst_error(case.problem, inputs, result) > 1
    for route in peers(case.problem, inputs, on_gpu=False).values():
        route()


@pytest.mark.usefixtures("torch")
def test_routings():
    from ckiree.tools.bench.tensors import routed_sizes

    problem = cases(SUITE, Settings(target="cpu", only=("qwen3_up",)))[0].problem
    skewed, sparse = routed_sizes(problem, "skewed"), routed_sizes(problem, "sparse")
    assert (len(skewed), skewed.sum(), skewed.max()) == (128, 32768, 16384)
    assert (len(sparse), sparse.sum(), (sparse > 0).sum()) == (128, 32768, 16)


@pytest.mark.usefixtures("torch")
def test_a_failing_case_does_not_stop_the_rest(tmp_path):
    too_large = {"name": "huge", "op": "reduce", "shape": [2**30, 2**20], "axes": [1]}
    settings, lines = Settings(target=best_target()), []
    chosen = cases([SMALL[2], too_large, SMALL[-1]], settings)
    benchmark(chosen, settings, lines.append, json_path=tmp_path / "results.json", verbose=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [case["valid"] for case in results["cases"]] == [True, False, True], lines
    assert results["families"]["gemm_list"]["ratio"] > 0
    assert any("reduce/huge" in line and "FAILED" in line for line in lines)
