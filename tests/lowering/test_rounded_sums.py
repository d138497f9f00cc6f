"""Epilogues on sums that are rounded to 16 bits first, as a training step has them: statistics, masks and residuals."""

import os

import numpy as np
import pytest

from ckiree.lowering.schedules import copy
from tests.lowering.handwritten import compare
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import HOPPER, NVIDIA, build, forcing, schedule_names

PIXELS = "2x9x11"


def cases(*rows):
    """Each is a schedule and a number of channels. All run on the hardware, and by default the first two emulated."""
    emulated = [(*row, "sm_90a") for row in (rows if "CKIREE_TEST_EFFORT" in os.environ else rows[:2])]
    on_hardware = [pytest.param(*row, "cuda", marks=NVIDIA.marks) for row in rows]
    return pytest.mark.parametrize("schedule, channels, target", emulated + on_hardware)


def convolved(function, schedule, channels):
    """Also gives its reference. Direct's is depthwise."""
    x, w = function.arguments[:2]
    padded = function.pad(x, [0, 1, 1, 0], [0, 1, 1, 0])
    subscripts = "n h+y w+x k, k y x -> n h w k" if schedule == "Direct" else "n h+y w+x c, k y x c -> n h w k"
    widen = "%a = arith.extf %x0 : bf16 to f32; %b = arith.extf %x1 : bf16 to f32"
    body = f"{widen}; %p = arith.mulf %a, %b : f32; %r = arith.addf %x2, %p : f32"
    y = function.generic(subscripts, [padded, w], f"{PIXELS}x{channels}xf32", body)

    def reference(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
        return rounded(np.einsum("nhwkyx,kyx->nhwk" if schedule == "Direct" else "nhwcyx,kyxc->nhwk", windows, w))

    return function.map("%r = arith.truncf %x0 : f32 to bf16", y, element="bf16"), reference


def operand_types(schedule, channels):
    if schedule == "Direct":
        return [f"{PIXELS}x{channels}xbf16", f"{channels}x3x3xbf16"]
    return [f"{PIXELS}x16xbf16", f"{channels}x3x3x16xbf16"]


def rounded(values):
    return values.astype("bfloat16").astype(np.float64)


def verify(function, results, inputs, reference, schedule, target):
    kernel = build(function.text(results), target, plan_for=forcing(schedule), lockstep=True)
    assert [name for name in schedule_names(kernel) if name != "Copy"][:1] == [schedule]
    image = len(inputs)  # No later launch reads the first result again.
    assert sum(image in each.buffers for each in kernel.manifest.direct.launches) == 1
    compare(kernel, inputs, reference)


@cases(("HopperGemm", 200), ("HaloResident", 24), ("Direct", 20), ("HaloStreamed", 16))
def test_statistics_lose_nothing_to_a_large_mean(schedule, channels, target):
    function = Function(*(types := operand_types(schedule, channels)))
    y, convolve = convolved(function, schedule, channels)
    sums = [
        function.generic(
            "n h w k -> k", [y], f"{channels}xf64",
            f"%e = arith.extf %x0 : bf16 to f64; %s = arith.mulf %e, %e : f64; %r = arith.addf %x1, {term} : f64",
            '{ck.precision = "f32_runs"}',
        )
        for term in ("%e", "%s")
    ]  # fmt: skip
    x, w = (sample(each, number) for number, each in enumerate(types))
    x, w[:] = x + 200, 0
    w[:, 1, 1] = 1  # No padding counts, so every result is near the mean.

    def reference(x, w):
        y = convolve(x, w)
        return y, y.sum((0, 1, 2)), (y * y).sum((0, 1, 2))

    verify(function, [y, *sums], [x.astype("bfloat16"), w], reference, schedule, target)


def masked_gradient(schedule, channels):
    """A data gradient with a residual's, a ReLU's mask, and a normalisation's two sums."""
    image = f"{PIXELS}x{channels}xbf16"
    function = Function(*(types := [*operand_types(schedule, channels), image, image, f"{channels}xf32"]))
    (dx, convolve), (residual, y, mean) = convolved(function, schedule, channels), function.arguments[2:]
    centred = function.map("%w = arith.extf %x0 : bf16 to f32; %r = arith.subf %w, %x1 : f32", y, mean, element="f32")
    zero = function.constant("0.0", "bf16")
    mask = f"%z = arith.constant 0.0 : f32; %c = arith.cmpf ogt, %x2, %z : f32; %r = arith.select %c, %s, {zero} : bf16"
    g = function.map(f"%s = arith.addf %x0, %x1 : bf16; {mask}", dx, residual, centred)
    wide = function.map("%r = arith.extf %x0 : bf16 to f32", g, element="f32")
    terms = wide, function.binary("mulf", wide, centred)
    sums = [
        function.generic("n h w k -> k", [each], f"{channels}xf32", "%r = arith.addf %x0, %x1 : f32") for each in terms
    ]

    def reference(x, w, residual, y, mean):
        g = np.where(y > mean, rounded(convolve(x, w) + residual), 0)
        return g, g.sum((0, 1, 2)), (g * (y - mean)).sum((0, 1, 2))

    return function, [g, *sums], [sample(each, number) for number, each in enumerate(types)], reference


@cases(("HaloStreamed", 40), ("Direct", 24), ("HopperGemm", 72), ("HaloResident", 128))
def test_a_masked_gradient_with_its_sums(schedule, channels, target):
    verify(*masked_gradient(schedule, channels), schedule, target)


@pytest.mark.skipif("CKIREE_TEST_EFFORT" not in os.environ, reason="needs CKIREE_TEST_EFFORT")
@pytest.mark.parametrize("schedule, target", [("Direct", "gfx942"), ("HaloResident", "sm_80")])
def test_other_targets(schedule, target):
    function, results, inputs, reference = masked_gradient(schedule, 24)
    compare(build(function.text(results), target, plan_for=forcing(schedule)), inputs, reference)


@cases(("Direct", 8))
def test_an_infinite_weight_reaches_only_its_own_sums(schedule, channels, target):
    function, results, inputs, _ = masked_gradient(schedule, channels)
    kernel = build(function.text(results), target, plan_for=forcing(schedule), lockstep=True)
    expected = kernel(*inputs)
    inputs[1][3, 0, 0] = np.inf
    for found, wanted in zip(kernel(*inputs), expected):
        assert not np.isfinite(found[..., 3].astype(np.float32)).all()
        np.testing.assert_array_equal(np.delete(found, 3, -1), np.delete(wanted, 3, -1))


@pytest.mark.parametrize("target", HOPPER)
def test_rows_that_share_a_scale(target, monkeypatch):
    monkeypatch.setattr(copy, "_FEWEST_SHARING", 0)
    function = Function(*(types := ("12x35x24xf32", "24xf32", "12x35x24xf32")))
    x, scale, residual = function.arguments
    kernel = build(function.text(function.binary("addf", function.binary("mulf", x, scale), residual)), target)
    assert ("shared_row", 4) in map(tuple, kernel.manifest.schedules[0]["patch"])
    compare(kernel, [sample(each, number) for number, each in enumerate(types)], lambda x, scale, r: x * scale + r)
