"""A training step's layers: operands that are normalised on their way in, and both gradients from one read."""

import itertools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest

from ckiree.lowering.planning import choice
from ckiree.lowering.planning.families import families_of
from tests.lowering.handwritten import compare
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import build, placed, schedule_names

WIDEN = "%a = arith.extf %x0 : bf16 to f32; %b = arith.extf %x1 : bf16 to f32"
PRODUCTS = f"{WIDEN}; %p = arith.mulf %a, %b : f32; %r = arith.addf %x2, %p : f32"


class Layer(NamedTuple):
    """Without `k`, it is depthwise. The `schedule` must do all but the last sums, in one launch."""

    schedule: str
    c: int
    k: int = 0
    taps: int = 1
    stride: int = 1
    pixels: tuple[int, int, int] = (2, 9, 11)  # Of x.
    keeps: bool = False  # Whether the computed operand is written out too.
    wanted: dict | None = None  # Fields that the schedule must have at least.

    @property
    def pad(self):
        return self.taps // 2

    def image(self, name, element="bf16", pad=0):
        batch, *sides = self.pixels
        sides = [side + 2 * pad if name == "x" else -(-side // self.stride) for side in sides]
        return "x".join(map(str, [batch, *sides, name == "y" and self.k or self.c, element]))

    def weights(self, element="bf16"):
        taps = f"{self.taps}x{self.taps}"
        return f"{self.k}x{taps}x{self.c}x{element}" if self.k else f"{self.c}x{taps}x{element}"

    def contract(self, function, out, type_, **operands):
        """The tensor `out` from the other two, all of which are named x, w and y."""
        k, rest = ("k", " c") if self.k else ("c", "")
        axes = dict(x=f"n h*{self.stride}+r v*{self.stride}+s c", w=f"{k} r s{rest}", y=f"n h v {k}")
        if "x" in operands:
            operands["x"] = function.pad(operands["x"], *[[0, self.pad, self.pad, 0]] * 2)
        subscripts = f"{', '.join(map(axes.get, operands))} -> {axes[out]}"
        return function.generic(subscripts, list(operands.values()), type_, PRODUCTS)

    def windows(self, padded):
        """For each tap, the view of a padded x that meets y."""
        rows, columns = (-(-side // self.stride) for side in self.pixels[1:])
        for r, s in itertools.product(range(self.taps), repeat=2):
            yield r, s, padded[:, r :: self.stride, s :: self.stride][:, :rows, :columns]

    def padded(self, x):
        return np.pad(x, [(0, 0), *[(self.pad, self.pad)] * 2, (0, 0)])


def wide(function, x):
    return function.map("%r = arith.extf %x0 : bf16 to f32", x, element="f32")


def narrow(function, x):
    return function.map("%r = arith.truncf %x0 : f32 to bf16", x, element="bf16")


def affine(function, x, scale, shift):
    return function.binary("addf", function.binary("mulf", wide(function, x), scale), shift)


def total(function, x):
    return function.generic("n h w k -> k", [x], f"{x.shape[-1]}xf32", "%r = arith.addf %x0, %x1 : f32")


def rounded(values):
    return values.astype("bfloat16").astype(np.float64)


def forward(layer):
    """Batch norm and a ReLU, a gate for each image's channels, the convolution, and the sum of its result."""
    types = layer.image("x"), f"{layer.c}xf32", f"{layer.c}xf32", f"{layer.pixels[0]}x{layer.c}xf32", layer.weights()
    x, scale, shift, gate, w = (function := Function(*types)).arguments
    active = function.relu(affine(function, x, scale, shift))
    gated = function.generic(
        "n h w c, n c -> n h w c", [active, gate], function.like(active), "%r = arith.mulf %x0, %x1 : f32"
    )
    operand = narrow(function, gated)
    y = narrow(function, layer.contract(function, "y", layer.image("y", "f32"), x=operand, w=w))

    def reference(x, scale, shift, gate, w):
        windows = layer.windows(layer.padded(operand := np.maximum(x * scale + shift, 0) * gate[:, None, None]))
        y = rounded(sum(each @ w[:, r, s].T if layer.k else each * w[:, r, s] for r, s, each in windows))
        return y, y.sum((0, 1, 2)), *[operand] * layer.keeps

    return function.text([y, total(function, wide(function, y)), *[operand] * layer.keeps]), types, reference


def backward(layer):
    """Batch norm's gradient, the convolution's two, and the mask and a sum for the batch norm before."""
    outer, inner = f"{layer.k or layer.c}xf32", f"{layer.c}xf32"
    types = layer.image("y"), layer.image("y"), outer, outer, layer.weights(), layer.image("x"), inner, inner
    g, y, slope, offset, w, x, scale, shift = (function := Function(*types)).arguments
    dy = narrow(function, function.binary("addf", wide(function, g), affine(function, y, slope, offset)))
    z = affine(function, x, scale, shift)
    whole = layer.contract(function, "x", layer.image("x", "f32", layer.pad), y=dy, w=w)
    part = function.slice(whole, [0, layer.pad, layer.pad, 0], [*layer.pixels, layer.c], layer.image("x", "f32"))
    zeros = function.constant("0.0", "f32"), function.constant("0.0", "bf16")
    mask = "%c = arith.cmpf ogt, %x1, {} : f32; %r = arith.select %c, %x0, {} : bf16".format(*zeros)
    dx = function.map(mask, narrow(function, part), z)
    active = narrow(function, function.relu(affine(function, x, scale, shift)))
    dw = layer.contract(function, "w", layer.weights("f32"), x=active, y=dy)

    def reference(g, y, slope, offset, w, x, scale, shift):
        dy, z, dw = g + y * slope + offset, x * scale + shift, np.zeros_like(w)
        whole = layer.padded(np.zeros_like(x))
        for (r, s, part), (*_, active) in zip(layer.windows(whole), layer.windows(layer.padded(np.maximum(z, 0)))):
            part += dy @ w[:, r, s] if layer.k else dy * w[:, r, s]
            dw[:, r, s] = np.einsum("nhwk,nhwc->kc" if layer.k else "nhwc,nhwc->c", dy, active)
        dx = np.where(z > 0, rounded(whole[:, layer.pad :, layer.pad :][:, : x.shape[1], : x.shape[2]]), 0)
        return dx, dw, dx.sum((0, 1, 2))

    return function.text([dx, dw, total(function, wide(function, dx))]), types, reference


def in_one_launch(layer):
    def suits(plan):
        first, *others = plan.records
        is_alone = first["schedule"] == layer.schedule and all(each["schedule"] == "GpuReduce" for each in others)
        is_alone |= layer.keeps and first.get("loads") == ("computed", "tma")
        return is_alone and all(first[name] >= least for name, least in (layer.wanted or {}).items())

    def plan_for(spec, target):
        if getattr(spec, "operand_copy", None) and not spec.finishes:
            return replace(choice.plan_for(spec, target), estimates=())
        if not getattr(spec, "finishes", ()):
            return choice.plan_for(spec, target)
        plans = (plan for family in families_of(spec, target, 24) for plan in family.plans)
        return replace(next(filter(suits, plans)), estimates=())

    return plan_for


def verify(write, layer, target):
    text, types, reference = write(layer)
    kernel = build(text, target, plan_for=layer.schedule and in_one_launch(layer) or None, lockstep=True)
    assert not layer.schedule or schedule_names(kernel)[0] == layer.schedule
    compare(kernel, [sample(each, number) for number, each in enumerate(types)], reference)
    return kernel


@placed(
    {
        "depthwise": (Layer("Direct", 12, taps=3, stride=2), "sm_90a", "gfx942"),
        "pointwise": (Layer("Pointwise", 24, 72, keeps=True), "sm_90a"),
        "wide": (Layer("HopperGemm", 136, 264, keeps=True), "sm_90a"),
    }
)
def test_forward(case, target):
    verify(forward, case, target)


@placed(
    {
        "segments": (Layer("Direct", 8, taps=3, pixels=(1, 23, 6), wanted={"segments": 2}), "sm_90a", "gfx942"),
        "strided": (Layer("Direct", 12, taps=5, stride=2), "sm_80", "gfx1100"),
        "widening": (Layer("Pointwise", 24, 136, pixels=(2, 9, 7)), "sm_90a"),
        "wide": (Layer("HopperGemm", 200, 392, pixels=(1, 9, 15), keeps=True), "sm_90a"),
        "narrowing": (Layer("Pointwise", 144, 24, pixels=(1, 9, 11)), "sm_90a"),
    }
)
def test_both_gradients(case, target):
    verify(backward, case, target)


@pytest.mark.gpu
@pytest.mark.nvidia
@pytest.mark.parametrize("write", [forward, backward])
def test_totals_in_several_rounds(write):
    verify(write, Layer("Pointwise", 256, 64, pixels=(3, 56, 57)), "cuda")


@placed({"depthwise": (Layer("Direct", 8, taps=3, pixels=(1, 5, 4)), "sm_90a")})
def test_an_infinity_reaches_only_what_depends_on_it(case, target):
    text, types, reference = backward(case)
    inputs = [sample(each, number) for number, each in enumerate(types)]
    inputs[0][0, 0, 0, 1] = inputs[4][3, 0, 0] = np.inf  # A corner of the gradient, and one of the filter.
    inputs[6][1], inputs[7][1] = 0, 1  # No activation is 0 in that channel.
    found = build(text, target, plan_for=in_one_launch(case), lockstep=True)(*inputs)
    with np.errstate(invalid="ignore"):
        dx, dw, _ = reference(*(each.astype(np.float64) for each in inputs))
    np.testing.assert_array_equal(found[0].astype(np.float64), dx)
    assert np.isfinite(found[1][1, 0]).all() and np.isposinf(found[1][1, 1:, 1:]).all()  # The first row meets padding.
    np.testing.assert_array_equal(np.delete(found[1], 1, 0), np.delete(dw, 1, 0))


def test_a_cpu_writes_the_shared_gradient_out():
    kernel = verify(backward, Layer("", 8, 16, taps=3), "cpu")
    assert schedule_names(kernel).count("CpuConv") == 2
