"""Whole modules: lists of launches over planned buffers, and what is left to IREE."""

import numpy as np
import pytest

import ckiree as ck
from ckiree.compilation import lowered
from ckiree.lowering.targets import find_target
from ckiree.runtime.dlpack import exportable
from tests.lowering.handwritten import compare
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import CUDA, build, forcing, schedule_names

everywhere = pytest.mark.parametrize("target", ["cpu", "sm_90a", "gfx942", CUDA])
on_gpus = pytest.mark.parametrize("target", ["sm_90a", CUDA])


def verify(function, types, results, reference, target, **options):
    """A GPU also gets its own tensors, which do not pass through IREE."""
    kernel = build(function.text(results), target, **options)
    assert kernel.manifest.direct and not kernel.manifest.left_to_iree
    inputs = [sample(each, number) for number, each in enumerate(types)]
    compare(kernel, inputs, reference)
    if target == "cuda" and inputs:
        compare(on_tensors(kernel), inputs, reference, kernel.manifest)
    return kernel


def on_tensors(kernel):
    import torch

    def run(*inputs, out):
        results = kernel(*(torch.from_dlpack(exportable(each)).cuda() for each in inputs))
        for array, result in zip(*(each if isinstance(each, tuple) else (each,) for each in (out, results))):
            array[...] = result.cpu().numpy()

    return run


def chain(function, length):
    x, w = function.arguments
    for _ in range(length):
        x = function.relu(function.matmul(x, w))
    return x


@everywhere
@pytest.mark.parametrize("rows", ["20", "?20"])
def test_equal_kernels_are_compiled_once_and_buffers_are_reused(rows, target):
    function = Function(*(types := (f"{rows}x8xf32", "8x8xf32")))

    def reference(x, w):
        for _ in range(5):
            x = np.maximum(x @ w, 0)
        return x

    direct = verify(function, types, chain(function, 5), reference, target).manifest.direct
    assert len(direct.launches) == 5 and len({each.name for each in direct.launches}) == 1 and len(direct.scratch) == 2


@everywhere
def test_a_softmax_between_two_products(target):
    function = Function(*(types := ("12x8xf32", "8x20xf32", "20x8xf32")))
    q, k, v = function.arguments
    weights = function.map("%r = math.absf %x0 : f32", function.matmul(q, k))
    totals = function.generic("m n -> m", [weights], "12xf32", "%r = arith.addf %x0, %x1 : f32")
    scaled = function.generic("m n, m -> m n", [weights, totals], "12x20xf32", "%r = arith.subf %x0, %x1 : f32")
    results = [function.matmul(scaled, v), totals]
    verify(
        function,
        types,
        results,
        lambda q, k, v: ((abs(q @ k) - abs(q @ k).sum(1)[:, None]) @ v, abs(q @ k).sum(1)),
        target,
    )


@everywhere
@pytest.mark.parametrize("dtype, size", [("f32", 4), ("bf16", 4), ("bf16", 24)])
def test_constant_weights(dtype, size, target):
    function = Function(*(types := (f"9x{size}x{dtype}",)))
    w = sample(f"{size}x{size}xf32", 1)
    weights = function.constant(f"dense<{w.tolist()}>", f"{size}x{size}x{dtype}")
    verify(function, types, function.matmul(function.arguments[0], weights), lambda x: x @ w, target)


@on_gpus
@pytest.mark.parametrize("rows", ["9", "?9"])
def test_ops_that_join_no_kernel_get_their_own(rows, target):
    function = Function(*(types := (f"{rows}x8xf32", "8x8xf32")))
    x, w = function.arguments
    y = function.matmul(x, w)
    totals = function.generic("m n -> n", [w], "8xf32", "%r = arith.addf %x0, %x1 : f32")
    results = [function.binary("mulf", y, totals), function.pad(w, [1, 0], [2, 3]), x, y, y]

    def reference(x, w):
        return x @ w * w.sum(0), np.pad(w, [(1, 2), (0, 3)]), x, x @ w, x @ w

    verify(function, types, results, reference, target)


@everywhere
def test_a_result_whose_size_no_argument_has(target):
    function = Function(*(types := ("?5x8xf32", "8x6xf32")))
    flat = function.collapse(function.matmul(*function.arguments), [[0, 1]], "?xf32")
    kernel = verify(function, types, flat, lambda a, b: (a @ b).ravel(), target)
    assert kernel(*(sample(each, 0) for each in ("3x8xf32", "8x6xf32"))).shape == (18,)


@everywhere
def test_a_module_without_arguments(target):
    function = Function()
    ones = function.constant("dense<1.0>", "4x6xf32")
    verify(
        function,
        (),
        function.generic("m n -> m", [ones], "4xf32", "%r = arith.addf %x0, %x1 : f32"),
        lambda: np.full(4, 6.0),
        target,
    )


@on_gpus
@pytest.mark.parametrize("rows", ["70", "?70"])
def test_a_producer_that_is_written_out_first(rows, target):
    function = Function(*(types := (f"{rows}x48xf16", "48x40xi8")))
    a, b = function.arguments
    y = function.matmul(function.relu(a), function.map("%r = arith.sitofp %x0 : i8 to f16", b, element="f16"))
    kernel = verify(function, types, y, lambda a, b: np.maximum(a, 0) @ b, target, plan_for=forcing("HopperGemm"))
    assert schedule_names(kernel)[2:] == ["HopperGemm"]


@pytest.mark.parametrize("columns, schedules", [(4096, ["Copy", "HopperGemm"]), (64, ["HopperGemm"])])
def test_cost_decides_whether_a_producer_is_fused(columns, schedules):
    function = Function("50000x512xf16", f"512x{columns}xf16")
    text = function.text(function.matmul(function.relu(function.arguments[0]), function.arguments[1]))
    assert [each["schedule"] for each in lowered(text, None, find_target("h100")).manifest.schedules] == schedules


def asserting():
    function = Function("?5x8xf32", "8x8xf32")
    fits = function.op(
        f"arith.cmpi ule, {function.dim(function.arguments[0], 0)}, {function.constant(4)} : index", "i1"
    )
    function.lines.append(f'cf.assert {fits}, "at most 4 rows"')
    return function.text(function.matmul(*function.arguments))


def test_an_assertion_is_kept():
    kernel, w = ck.compile(asserting()), sample("8x8xf32", 0)
    np.testing.assert_array_equal(kernel(w[:4], w), w[:4] @ w)
    with pytest.raises(ck.DeviceError, match="at most 4 rows"):
        kernel(w[:5], w)


def test_describe_lists_what_is_left_to_iree_and_why():
    function = Function("8x8xf32")
    y = function.matmul(*function.arguments * 2)
    odd = function.generic("m n -> m", [y], "8xf32", "%r = arith.subf %x0, %x1 : f32")
    text = function.text(function.binary("mulf", y, odd))
    line = next(number for number, each in enumerate(text.splitlines(), 1) if each.startswith(f"{odd} ="))
    described = ck.compile(text, target="h100").describe().partition("Left to IREE\n")[2].splitlines()
    assert (
        f"  linalg.generic at line {line}: no schedule takes a combiner that is no sum, product, minimum or maximum"
        in described
    )
    assert described[-1].endswith("it joins no contraction or reduction")
    assert "cf.assert at line 6: it may have side effects" in ck.compile(asserting()).describe()
    with pytest.raises(ck.ArgumentError, match="needs IREE's pipelines for cf.assert"):
        build(asserting(), "sm_90a")


@pytest.mark.gpu
def test_a_list_of_launches_is_captured_in_a_graph(torch):
    function = Function("64x64xf32", "64x64xf32")
    kernel = ck.compile(function.text(chain(function, 3)), target="cuda")
    x, w = torch.ones(64, 64, device="cuda"), torch.eye(64, device="cuda")
    kernel(x, w)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = kernel(x, w)
    w *= 2
    graph.replay()
    assert result.equal(8 * x)
