"""The expert layer's module, and the sort in it, on each kind of target."""

import re
from dataclasses import replace

import numpy as np
import pytest

import ckiree as ck
from ckiree import tuning
from ckiree.compilation import linalg
from ckiree.lowering.kernel.sides import sides_of
from ckiree.lowering.module import driver
from ckiree.lowering.spec.specs import Gemm
from ckiree.lowering.targets import find_target
from ckiree.ops.experts.problem import UNGATED
from ckiree.ops.reference import check, reference
from ckiree.ops.samples import sample_inputs
from tests.lowering.running import CUDA, blank, build, forcing, placed, run, schedule_names, verify


def layer(tokens=37, hidden=64, inner=32, experts=5, top=2, *, order="column", biases=False, **options):
    columns = inner * (1 if options.get("activation") in UNGATED else 2)
    if biases:
        options |= {"up_bias": (experts, columns), "down_bias": (experts, hidden)}
    return ck.Experts(
        x=(tokens, hidden),
        up=ck.ArrayType((experts, hidden, columns), order=order),
        down=ck.ArrayType((experts, inner, hidden), order=order),
        **{"index": (tokens, top), "weights": (tokens, top), "dtype": "bfloat16"} | options,
    )


LAYERS = {
    "geglu": (layer(activation="geglu", dtype="float16", order="row", index=ck.ArrayType((37, 2), "int32")), "gfx1100"),
    "gpt_oss": (layer(activation="gpt_oss", order="row", biases=True, limit=2.0), "sm_90a"),
    "decoding": (
        layer(3, 320, 96, activation="gpt_oss", biases=True, weights=ck.ArrayType((3, 2), "float32")),
        "sm_80",
    ),
    "odd_sizes": (layer(9, 21, 5, 3, 3, activation="relu2", dtype="float32", biases=True), "sm_120"),
}


@pytest.mark.sampled(3)
@placed(LAYERS)
def test_a_layer_is_only_our_launches(case, target):
    kernel = verify(case, target)
    assert kernel.manifest.direct
    assert schedule_names(kernel).count("CountingSort") == 1


@placed({"swiglu": (layer(), "sm_90a", "cpu", "gfx942")})
def test_one_kernel_takes_any_token_count_and_drops_choices_out_of_range(case, target):
    kernel, random = build(case, target), np.random.default_rng(0)
    for tokens in (0, 1, 150):
        problem = layer(tokens)
        x, up, down, index, weights = sample_inputs(problem)
        index[...] = random.choice([0, 0, 0, 3, 4, 5, -1, 2**32, 2**32 + 1, -(2**63)], index.shape)
        weights[(index < 0) | (index > 4)] = up[1] = down[2] = np.nan
        result = run(kernel, problem, [x, up, down, index, weights])
        assert not np.isnan(result.astype(float)).any()
        check(problem, result, x, up, down, index, weights)


@pytest.mark.parametrize("target", ["sm_90a", CUDA])
def test_one_token_drops_choices_too(target):
    problem = layer(1, top=4, biases=True)
    x, up, down, index, weights, up_bias, down_bias = inputs = sample_inputs(problem)
    index[...] = [2, -1, 2, 5]
    weights[0, 1] = up[::4] = down[::4] = up_bias[::4] = down_bias[::4] = np.nan
    assert not np.isnan(verify(problem, target, inputs=inputs)(*inputs).astype(float)).any()


def test_nan_stays_in_its_token():
    problem = layer()
    inputs = sample_inputs(problem)
    inputs[0][3, 7], inputs[4][5, 0] = np.nan, np.nan
    assert np.isnan(build(problem, "sm_80")(*inputs).astype(float)).any(1).nonzero()[0].tolist() == [3, 5]


GRADIENTS = {
    "swiglu": (layer(70, 64, 64, 2, dtype="float16"), "sm_90a"),
    "gpt_oss": (
        layer(9, 16, 8, 3, activation="gpt_oss", order="row", biases=True, limit=50.0, dtype="float32"),
        "gfx1100",
    ),
    **{
        name: (layer(5, 8, 8, 2, activation=name, dtype="float32"), "sm_80")
        for name in ("geglu", "geglu_tanh", "relu2")
    },
}


@pytest.mark.sampled(3)
@placed(GRADIENTS)
def test_gradients_give_the_change_along_any_direction(case, target):
    is_whole = case.activation in ("swiglu", "gpt_oss")
    names = [name for name in case.inputs() if name != "index"] if is_whole else ["up", "weights"]
    forward, backward = replace(case, keeps=True), replace(case, gradients=names)
    inputs, dy = sample_inputs(case), sample_inputs(case, 1)[0]
    inputs[3][::5, 0] = case.experts
    result, *kept = build(forward, target)(*inputs)
    check(case, result, *inputs)
    # So small a layer would not get the kernel that gathers as it sums.
    plan_for = forcing("HopperGemm") if target == "sm_90a" else None
    kernel = build(backward, target, plan_for=plan_for)
    gradients = kernel(*inputs, dy, *kept, out=list(map(blank, backward.outputs())))
    if case.activation == "swiglu":
        assert not any(
            each.any() for each in kernel(*sample_inputs(layer(0, 64, 64, 2, dtype="float16", gradients=names)))
        )

    exact = dict(zip(case.inputs(), inputs))
    wide = {name: replace(each, dtype="float64") for name, each in case.inputs().items() if name != "index"}
    wide = replace(case, out_dtype=None, **wide)
    for name, gradient in zip(names, gradients):
        for way in np.random.default_rng(0).normal(size=(2, *gradient.shape)):
            ahead, behind = (
                reference(wide, *(exact | {name: exact[name] + way * by}).values()) for by in (1e-6, -1e-6)
            )
            terms = gradient * way
            roundoff = 8 * np.finfo(case.dtype).resolution
            assert terms.sum() == pytest.approx(
                ((ahead - behind) * dy).sum() / 2e-6, abs=roundoff * np.linalg.norm(terms)
            )


RANKS = """
#own = affine_map<(i, j) -> (i)>
#other = affine_map<(i, j) -> (j)>
func.func @main(%keys: tensor<?xi32> {ck.typical = [TYPICAL]}) -> tensor<?xi64> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0 : i64
  %one = arith.constant 1 : i64
  %last = arith.constant LAST : i32
  %count = tensor.dim %keys, %c0 : tensor<?xi32>
  %empty = tensor.empty(%count) : tensor<?xi64>
  %zeros = linalg.fill ins(%zero : i64) outs(%empty : tensor<?xi64>) -> tensor<?xi64>
  %ranks = linalg.generic {indexing_maps = [#own, #other, #own], iterator_types = ["parallel", "reduction"]}
      ins(%keys, %keys : tensor<?xi32>, tensor<?xi32>) outs(%zeros : tensor<?xi64>) {
  ^bb0(%a: i32, %b: i32, %sum: i64):
    %i = linalg.index 0 : index
    %j = linalg.index 1 : index
    %own = arith.minui %a, %last : i32
    %other = arith.minui %b, %last : i32
    %earlier = arith.cmpi TIES, %i, %j : index
    %not_less = arith.cmpi uge, %own, %other : i32
    %more = arith.cmpi ugt, %own, %other : i32
    %before = arith.select %earlier, %not_less, %more : i1
    %term = arith.select %before, %one, %zero : i64
    %next = arith.addi %sum, %term : i64
    linalg.yield %next : i64
  } -> tensor<?xi64>
  return %ranks : tensor<?xi64>
}
"""


def ranks(typical, last, ties="ugt"):
    return re.sub("TYPICAL|LAST|TIES", lambda word: str({"TYPICAL": typical, "LAST": last}.get(word[0], ties)), RANKS)


@placed(
    {"one_block": ((40, 6), "cpu"), "blocks": ((5000, 70), "sm_90a", "gfx942"), "many_keys": ((300, 4096), "sm_80")}
)
def test_a_count_of_the_keys_before_each_is_a_stable_sort(case, target):
    typical, last = case
    kernel = build(ranks(typical, last), target)
    assert schedule_names(kernel) == ["CountingSort"]
    for count in (1, 33, 4500 if typical > 1000 else 200):
        keys = np.random.default_rng(count).integers(-1, last + 2, count, np.int32)
        order = np.minimum(keys.view(np.uint32), last).argsort(stable=True)
        np.testing.assert_array_equal(kernel(keys), order.argsort())


def test_another_count_is_no_sort():
    kernel = ck.compile(ranks(40, 6, ties="ult"))
    assert "CountingSort" not in schedule_names(kernel)
    assert kernel(np.array([2, 1, 2], np.int32)).tolist() == [2, 0, 1]


def test_token_counts_share_a_few_kernels():
    assert len({tuning.representative(layer(2**bits + 1, experts=128, top=8)) for bits in range(20)}) == 5


@pytest.mark.parametrize("activation", ["gpt_oss", "silu"])
def test_a_layer_is_one_sort_two_products_and_a_sum(activation):
    specs = driver.specs_of(linalg(layer(activation=activation, biases=True, keeps=True)), find_target("h100"))
    assert [type(each).__name__ for each in specs] == ["Sort", "Gemm", "Gemm", "Elementwise"]


@pytest.mark.parametrize("tokens", [1, 37])
def test_interleaved_columns_that_are_adjacent_in_memory_are_loaded_as_vectors(tokens):
    specs = driver.specs_of(linalg(layer(tokens, activation="gpt_oss", order="row", biases=True)), find_target("h100"))
    assert [sides_of(each)[1].lanes for each in specs if isinstance(each, Gemm)] == [8, 8]


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"up": (5, 64, 32)}, r"\[E, H, 2 I\]"),
        ({"index": (36, 2)}, "x is .* and index is"),
        ({"weights": (37, 3)}, r"weights has shape \(37, 3\); it must be \(37, 2\)"),
        ({"index": ck.ArrayType((37, 2), "float32")}, "the type of index is float32"),
        ({"up": ck.ArrayType((5, 64, 64), "float16")}, "the type of up is float16"),
        ({"down_bias": (64,)}, "down_bias has shape"),
        ({"activation": "glu"}, "activation='glu' must be one of"),
        ({"limit": float("nan")}, "limit=nan must be a positive number"),
        ({"up": (5000, 64, 64), "down": (5000, 32, 64)}, "the number of experts holds 5000"),
        ({"up_scale": (5, 1, 1)}, "up_scale needs weights of 8 or 4 bits"),
    ],
)
def test_a_mistake_is_named(changes, message):
    with pytest.raises(ck.CkireeError, match=message):
        replace(layer(), **changes)
