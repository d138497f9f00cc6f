"""Epilogues with several results: more stores, results in parts, and totals over rows or columns."""

import numpy as np
import pytest

from tests.lowering.handwritten import compare
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import NVIDIA, build, forcing, schedule_names


def on_gpus(*schedules):
    return [
        pytest.param(name, target, marks=NVIDIA.marks * (target == "cuda"))
        for name in schedules
        for target in ("sm_90a", "cuda")
    ]


GEMMS = [("CpuGemm", "cpu"), ("TiledGemm", "sm_80"), ("TiledGemm", "gfx942"), *on_gpus("TiledGemm", "HopperGemm")]
CONVS = [("CpuConv", "cpu"), ("TiledGemm", "gfx1100"), *on_gpus("HopperGemm", "HaloResident", "HaloStreamed")]
CONVS += [("HaloResident", "sm_80"), ("HaloResident", "gfx942")]
each_gemm = pytest.mark.parametrize("schedule, target", GEMMS)
WINDOW = "{dilations = dense<1> : vector<2xi64>, strides = dense<1> : vector<2xi64>}"


def verify(function, types, results, reference, schedule, target, *, kernels=1):
    """One launch of the schedule must do it all, but for so many `kernels` in all."""
    kernel = build(function.text(results), target, plan_for=forcing(schedule), lockstep=target != "gfx942")
    names = [name for name in schedule_names(kernel) if name != "Copy"]
    assert kernel.manifest.direct and names[0] == schedule and (len(names) == kernels or target == "cpu"), names
    compare(kernel, [sample(each, number) for number, each in enumerate(types)], reference)
    return kernel


def narrowed(function, x):
    return function.map("%r = arith.truncf %x0 : f32 to f16", x, element="f16")


def columns(function, x, first, count, stride=1):
    return function.slice(x, [0, first], [x.shape[0], count], f"{x.shape[0]}x{count}xf32", [1, stride])


def total(function, subscripts, x, type_, body="%r = arith.addf %x0, %x1 : f32"):
    return function.generic(subscripts, [x], type_, body)


@each_gemm
def test_a_result_and_its_activation(schedule, target):
    function = Function(*(types := ("70x48xf16", "48x40xf16")))
    y = function.matmul(*function.arguments)
    results = [narrowed(function, y), function.transpose(function.relu(y), 1, 0)]
    verify(function, types, results, lambda a, b: (a @ b, np.maximum(a @ b, 0).T), schedule, target)


@each_gemm
@pytest.mark.parametrize("is_interleaved", [False, True])
def test_a_gate_with_its_input(is_interleaved, schedule, target):
    function = Function(*(types := ("70x48xf16", "80x48xf16")))
    y = function.matmul(function.arguments[0], function.transpose(function.arguments[1], 1, 0))
    gate, up = (columns(function, y, n, 40, 2) if is_interleaved else columns(function, y, 40 * n, 40) for n in (0, 1))

    def reference(a, b):
        y = a @ b.T
        gate, up = (y[:, ::2], y[:, 1::2]) if is_interleaved else (y[:, :40], y[:, 40:])
        return np.maximum(gate, 0) * up, y

    results = [function.binary("mulf", function.relu(gate), up), narrowed(function, y)]
    verify(function, types, results, reference, schedule, target)


@each_gemm
@pytest.mark.parametrize("count", [3, 4])
def test_more_parts(count, schedule, target):
    function = Function(*(types := ("33x48xf16", f"{24 * count}x48xf16")))
    y = function.matmul(function.arguments[0], function.transpose(function.arguments[1], 1, 0))
    first, second, *others = (columns(function, y, 24 * part, 24) for part in range(count))
    result = function.binary("subf", first, function.binary("mulf", second, others[0]))

    def reference(a, b):
        parts = np.split(a @ b.T, count, axis=1)
        return parts[0] - parts[1] * parts[2], parts[-1]

    verify(function, types, [result, others[-1]], reference, schedule, target)


@each_gemm
def test_the_gradient_of_a_gate(schedule, target):
    function = Function(*(types := ("70x48xf16", "48x40xf16", "70x80xf32")))
    dh, whole = function.matmul(*function.arguments[:2]), function.empty("70x80xf32")
    for half in (0, 1):
        part = function.binary("mulf", dh, columns(function, function.arguments[2], 40 - 40 * half, 40))
        whole = function.insert(part, whole, [0, 40 * half], [70, 40])

    def reference(dy, w, saved):
        return np.tile(dy @ w, 2) * np.roll(saved, 40, axis=1)

    verify(function, types, narrowed(function, whole), reference, schedule, target)


@each_gemm
def test_totals_over_rows_and_columns(schedule, target):
    function = Function(*(types := ("2x150x48xf16", "2x48x136xf16")))
    y = function.named("batch_matmul", function.arguments, "2x150x136xf32")
    squares = total(function, "g m n -> g n", function.binary("mulf", y, y), "2x136xf32")
    peaks = total(function, "g m n -> g m", y, "2x150xf32", "%r = arith.maximumf %x0, %x1 : f32")

    def reference(a, b):
        return a @ b, ((a @ b) ** 2).sum(1), np.maximum((a @ b).max(2), 0)

    kernel = verify(function, types, [y, squares, peaks], reference, schedule, target, kernels=3)
    first, *finishes = kernel.manifest.direct.launches
    assert target == "cpu" or all(2 not in each.buffers for each in finishes)  # None reads the result again.


def convolved(function):
    x, w = function.arguments[:2]
    return function.named(
        "conv_2d_nhwc_fhwc", [function.pad(x, [0, 1, 1, 0], [0, 1, 1, 0]), w], "2x9x11x24xf32", WINDOW
    )


def convolve(x, w):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    return np.einsum("nhwcyx,kyxc->nhwk", windows, w)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("schedule, target", CONVS)
def test_a_convolution_with_its_statistics(schedule, target):
    function = Function(*(types := ("2x9x11x16xf16", "24x3x3x16xf16", "24xf32")))
    y = convolved(function)
    centred = function.binary("subf", y, function.arguments[2])
    sums = [total(function, "n h w k -> k", each, "24xf32") for each in (y, function.binary("mulf", centred, y))]

    def reference(x, w, mean):
        y = convolve(x, w)
        return y, np.maximum(y, 0), y.sum((0, 1, 2)), ((y - mean) * y).sum((0, 1, 2))

    results = [y, narrowed(function, function.relu(y)), *sums]
    kernel = verify(function, types, results, reference, schedule, target, kernels=3)
    assert target == "cpu" or all(3 not in each.buffers for each in kernel.manifest.direct.launches[-2:])


@pytest.mark.parametrize("schedule, target", [("CpuConv", "cpu"), ("Direct", "gfx942"), *on_gpus("Direct")])
def test_a_depthwise_convolution_with_two_stores(schedule, target):
    function = Function(*(types := ("2x9x11x8xf32", "3x3x8xf32")))
    y = function.named("depthwise_conv_2d_nhwc_hwc", function.arguments, "2x7x9x8xf32", WINDOW)

    def reference(x, w):
        y = np.einsum("nhwcyx,yxc->nhwc", np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2)), w)
        return y, np.maximum(y, 0)

    verify(function, types, [y, narrowed(function, function.relu(y))], reference, schedule, target)


@pytest.mark.parametrize("schedule, target", [("CpuReduce", "cpu"), ("GpuReduce", "gfx942"), *on_gpus("GpuReduce")])
@pytest.mark.parametrize("kept, shape", [("i", (16, 300)), ("j", (9000, 5))])
def test_a_reduction_with_several_combiners(kept, shape, schedule, target):
    size = shape[kept == "j"]
    x, result = f"tensor<{shape[0]}x{shape[1]}xf32>", f"tensor<{size}xf32>"
    function = Function(f"{shape[0]}x{shape[1]}xf32")
    zeros, out = function.zeros(f"{size}xf32"), f"affine_map<(i, j) -> ({kept})>"
    kinds = ", ".join('"parallel"' if loop == kept else '"reduction"' for loop in "ij")
    function.lines.append(f"""
        %r:3 = linalg.generic {{indexing_maps = [affine_map<(i, j) -> (i, j)>, {out}, {out}, {out}],
            iterator_types = [{kinds}]}} ins(%arg0 : {x})
            outs({zeros}, {zeros}, {zeros} : {result}, {result}, {result}) {{
        ^bb0(%x: f32, %a: f32, %b: f32, %c: f32):
          %square = arith.mulf %x, %x : f32
          %sum = arith.addf %x, %a : f32
          %squares = arith.addf %square, %b : f32
          %least = arith.minimumf %c, %x : f32
          linalg.yield %sum, %squares, %least : f32, f32, f32
        }} -> ({result}, {result}, {result})""")
    kernel = build(function.text([zeros._replace(name=f"%r#{number}") for number in range(3)]), target)
    assert kernel.manifest.direct and set(schedule_names(kernel)) == {schedule}
    axis = int(kept == "i")
    compare(
        kernel,
        [sample(f"{shape[0]}x{shape[1]}xf32", 0)],
        lambda x: (x.sum(axis), (x * x).sum(axis), x.min(axis, initial=0)),
    )
