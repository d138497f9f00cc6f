import json
from pathlib import Path

import numpy as np
import pytest

import ckiree as ck
from ckiree import ArgumentError
from ckiree.ops.reference import reference, rounded
from ckiree.runtime.devices import best_target
from ckiree.tools.bench.cases import Settings, cases
from ckiree.tools.bench.report import benchmark
from ckiree.tools.problems import conv_problem, function_call, gemm_problem, moved_elements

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
    {"name": "absmax", "op": "reduce", "shape": [4, 50], "axes": [1], "kind": "absmax"},
    {"name": "norm", "op": "reduce", "shape": [4, 500], "axes": [1], "kind": "norm2", "dtype": "float32"},
]
CPU = Settings(target="cpu")


def test_the_suite_reads_and_filters():
    assert len(cases(SUITE, CPU)) == 25 * 3 + 16 + 13
    chosen = cases(SUITE, Settings(target="cpu", only=("conv_fwd/resnext_*4", "lora")))
    assert [case.label for case in chosen] == ["conv_fwd/resnext_14", "gemm_ragged/lora_rank16"]
    assert {case.problem.form for case in cases(SUITE, Settings(target="cpu", dtype="fp8"))} == {"ragged_m"}


def test_scaling_bounds_every_case_and_leaves_small_ones():
    scaled = Settings(target="cpu", scaled=True)
    suite = {case.label: case for case in cases(SUITE, scaled)}
    assert all(case.problem.flops <= 4e9 and moved_elements(case.problem) <= 1e7 for case in suite.values())
    assert suite["conv_fwd/resnet_3x3_56"].scaled_to == {"batch": 16}
    assert suite["gemm_ragged/lora_rank16"].scaled_to == {"rows": 2048, "groups": 16}
    assert cases(SMALL, scaled) == cases(SMALL, CPU)


@pytest.mark.parametrize(
    ("entry", "words"), [({"op": "reduce"}, "it has no 'shape'"), (SMALL[0] | {"strides": 2}, "unknown key 'strides'")]
)
def test_a_bad_workload_is_named(entry, words):
    with pytest.raises(ArgumentError, match=f"workload 2 .*{words}"):
        cases([SMALL[0], entry], CPU)


@pytest.mark.sampled(2)
@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("case", cases(SMALL, CPU), ids=lambda case: case.label)
def test_the_check_passes_our_result_and_fails_another(case, monkeypatch, no_earlier_calls):
    import torch
    from torch.utils._pytree import tree_leaves

    from ckiree.tools.bench.peers import peers
    from ckiree.tools.bench.reference import expected, worst_error
    from ckiree.tools.bench.tensors import sample_tensors

    kernel, used = case.kernel("cpu"), []
    kernel = getattr(kernel, "kernel", kernel)
    monkeypatch.setattr(kernel, "prepare", lambda arguments: used.append(1) or type(kernel).prepare(kernel, arguments))
    inputs = sample_tensors(case.problem, "cpu", "uneven")
    result = function_call(case.problem, list(inputs.values()))()
    assert used, "the function compiled another kernel than the one that the benchmark prepares"
    assert worst_error(case.problem, result, expected(case.problem, inputs)) <= 1
    first = result[0] if isinstance(result, list | tuple) else result
    first[(0,) * first.ndim] += 0.5
    assert worst_error(case.problem, result, expected(case.problem, inputs)) > 1
    for name, route in peers(case.problem, inputs, on_gpu=False).items():
        assert sum(each.numel() for each in tree_leaves(route())) == sum(map(torch.numel, tree_leaves(result))), name


WINDOW = {"groups": 2, "batch": 2, "k": 3, "c": 4, "filter": [3, 2], "input": [7, 6], "stride": 2, "bias": True}
LOPSIDED = WINDOW | {"padding": [(0, 2), (2, 1)], "alpha": 0.5, "beta": 2}
SCALED = {"mnk": [(24, 6, 16)], "groups": 3, "bias": True, "alpha": 0.5, "beta": 2}


@pytest.mark.parametrize(
    "problem",
    [
        conv_problem(direction="fwd", layout="NHWGC", activation="gelu", **LOPSIDED),
        conv_problem(direction="bwd_data", layout="NCHW", dtype="f32", compute_dtype="fp8", **LOPSIDED),
        conv_problem(direction="bwd_weight", layout="GNHWC", dtype="int8", **LOPSIDED),
        conv_problem(
            direction="bwd_data", dtype="fp8", **LOPSIDED | {"filter": [3], "input": [8], "padding": [(2, 0)]}
        ),
        gemm_problem(form="list", scales="row", activation="swiglu", b_dtype="int8", **SCALED),
        gemm_problem(form="list", dtype="int8", out_dtype="int8", **SCALED),
        gemm_problem(form="ragged_m", scales="row", tokens=5, dtype="fp8", activation="relu", **SCALED),
        gemm_problem(form="ragged_m", scales="tensor", dtype="f32", compute_dtype="tf32", **SCALED),
        gemm_problem(form="ragged_k", scales="row", activation="silu", out_dtype="fp8", **SCALED),
        ck.Reduce(x=(4, 5, 6), axis=(0, 2), op="absmax", return_indices=True, keepdims=True, alpha=2, beta=3),
        ck.Reduce(x=(4, 50), axis=1, op="sum_squares", dtype="int8"),
        ck.Reduce(x=(2, 200_000), axis=1, op="norm1"),
    ],
)
def test_the_pytorch_reference_agrees_with_numpys(problem, torch):
    from torch.utils._pytree import tree_leaves, tree_map

    from ckiree.tools.bench.reference import expected, worst_error
    from ckiree.tools.bench.tensors import sample_tensors

    def to_numpy(tensor):
        return tensor.double().numpy().astype(str(tensor.dtype).removeprefix("torch."))

    inputs, outputs = sample_tensors(problem, "cpu", "uneven"), problem.outputs()
    old = [np.full(each.shape, 3.0) for each in outputs]
    exact = tree_leaves(reference(problem, *tree_map(to_numpy, list(inputs.values())), out=old))
    with np.errstate(over="ignore"):
        stored = [rounded(values, each.dtype).astype(np.float64) for values, each in zip(exact, outputs)]
    results = [torch.tensor(values).to(getattr(torch, each.dtype)) for values, each in zip(stored, outputs)]
    assert worst_error(problem, results, expected(problem, inputs, 3)) <= 1
    results[-1] = torch.zeros_like(results[-1])
    assert worst_error(problem, results, expected(problem, inputs, 3)) > 1


@pytest.mark.usefixtures("torch")
def test_routings():
    from ckiree.tools.bench.tensors import routed_sizes

    problem = cases(SUITE, Settings(target="cpu", only=("qwen3_up",)))[0].problem
    skewed, sparse = routed_sizes(problem, "skewed"), routed_sizes(problem, "sparse")
    top = routed_sizes(problem, "top-k")
    assert (len(top), top.sum()) == (128, 32768) and 10 < top.std() < 20
    assert (len(skewed), skewed.sum(), skewed.max()) == (128, 32768, 16384)
    assert (len(sparse), sparse.sum(), (sparse > 0).sum()) == (128, 32768, 16)


LAYER = {"op": "experts", "tokens": 9, "hidden": 32, "inner": 32, "experts": 4, "top": 2, "dtype": "bfloat16"}
BLOCK_SCALED = dict(op="grouped_gemm", form="ragged_m", rows=9, n=144, k=256, groups=2, dtype="fp8", scales="block")


@pytest.mark.usefixtures("torch")
@pytest.mark.parametrize("entry", [LAYER | {"training": True}, LAYER | {"quantised": "mxfp4"}, BLOCK_SCALED])
def test_a_layers_check_passes_its_peers_and_fails_another_result(entry):
    from ckiree.tools.bench.peers import peers
    from ckiree.tools.bench.reference import expected, worst_error
    from ckiree.tools.bench.tensors import sample_tensors

    problem = cases([entry], CPU)[-1].problem
    inputs = sample_tensors(problem, "cpu", "top-k")
    wanted = expected(problem, inputs)
    for route in peers(problem, inputs, on_gpu=False).values() if entry is not BLOCK_SCALED else ():
        assert worst_error(problem, route(), wanted) <= 1
    assert worst_error(problem, [each.bfloat16() * 1.1 for each in wanted], wanted) > 1
    if "training" not in entry:
        assert worst_error(problem, function_call(problem, list(inputs.values()))(), wanted) <= 1
    assert cases(json.loads((Path(__file__).parents[2] / "benchmarks/experts.json").read_text()), CPU)


@pytest.mark.usefixtures("torch")
def test_a_failing_case_does_not_stop_the_rest(tmp_path):
    too_large = {"name": "huge", "op": "reduce", "shape": [2**27, 2**20], "axes": [1]}
    settings, lines = Settings(target=best_target()), []
    chosen = cases([SMALL[2], too_large, SMALL[-1]], settings)
    benchmark(chosen, settings, lines.append, json_path=tmp_path / "results.json", verbose=True)
    results = json.loads((tmp_path / "results.json").read_text())
    assert [case["valid"] for case in results["cases"]] == [True, False, True], lines
    assert results["families"]["gemm_list"]["ratio"] > 0
    assert any("reduce/huge" in line and "FAILED" in line for line in lines)
