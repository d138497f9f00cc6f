"""Hand-written convolutions: named ops and generics, with their padding, producers and consumers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.lowering.handwritten import module_test

X, W = "2x9x8x8xf16", "3x2x8x16xf16"
SAME = [0, 1, 0, 0], [0, 1, 1, 0]


def window(stride=1, dilation=1, rank=2):
    return f"{{strides = dense<{stride}> : vector<{rank}xi64>, dilations = dense<{dilation}> : vector<{rank}xi64>}}"


def patches(x, padding=([0] * 4,) * 2, fill=0, axes=(1, 2)):
    """The 3 x 2 window at each position, in two more axes."""
    return sliding_window_view(np.pad(x, list(zip(*padding)), constant_values=fill), (3, 2), axes)


def nhwc(x, w, *padding):
    return np.einsum("nhwcrs,rsck->nhwk", patches(x, *padding), w)


@module_test(X, W, "16xf32")
def test_padding_a_stride_a_bias_and_a_clamp(f, x, w, bias):
    y = f.named("conv_2d_nhwc_hwcf", [f.pad(x, *SAME), w], f.broadcast(bias, "2x5x4x16xf32", 0, 1, 2), window(2))
    clamped = f.binary("minimumf", f.relu(y), f.constant(6.0, "f32"))
    return clamped, lambda x, w, bias: np.clip(nhwc(x, w, SAME)[:, ::2, ::2] + bias, 0, 6)


@module_test("2x8x9x8xf32", "6x4x3x2xf32", "2x6x9x8xf32")
def test_groups_channels_first_with_a_residual(f, x, w, old):
    padding = [0, 0, 1, 0], [0, 0, 1, 1]
    images = f.expand(f.pad(x, *padding), [[0], [1, 2], [3], [4]], "2x2x4x11x9xf32")
    filters = f.expand(w, [[0, 1], [2], [3], [4]], "2x3x4x3x2xf32")
    y = f.named("conv_2d_ngchw_gfchw", [images, filters], "2x2x3x9x8xf32", window())

    def reference(x, w, old):
        parts = patches(x, padding, axes=(2, 3)).reshape(2, 2, 4, 9, 8, 3, 2)
        return np.einsum("ngchwrs,gkcrs->ngkhw", parts, w.reshape(2, 3, 4, 3, 2)).reshape(old.shape) + old

    return f.binary("addf", f.collapse(y, [[0], [1, 2], [3], [4]], old.type), old), reference


@module_test(X, "3x2x8x2xf16")
def test_depthwise_with_a_multiplier(f, x, w):
    y = f.named("depthwise_conv_2d_nhwc_hwcm", [x, w], "2x7x7x8x2xf32", window())
    return y, lambda x, w: np.einsum("nhwcrs,rscm->nhwcm", patches(x), w)


@module_test("2x8x9x8xf16", "3x2x8xf16")
def test_padding_before_a_change_of_layout(f, x, w):
    images = f.transpose(f.pad(x, [0, 0, 1, 0], [0, 0, 1, 1]), 0, 2, 3, 1)
    y = f.named("depthwise_conv_2d_nhwc_hwc", [images, w], "2x9x8x8xf32", window())
    return f.transpose(y, 0, 3, 1, 2), lambda x, w: np.einsum(
        "nhwcrs,rsc->nchw", patches(np.moveaxis(x, 1, 3), SAME), w
    )


@module_test("3x4x30xi8", "5x4x3xi8")
def test_one_dilated_axis(f, x, w):
    y = f.named("conv_1d_ncw_fcw", [x, w], "3x5x26xi32", window(1, 2, rank=1))
    return y, lambda x, w: np.einsum("ncwr,kcr->nkw", sliding_window_view(x.astype(int), 5, 2)[..., ::2], w)


@module_test("9x8xf32", "3x2xf32")
def test_no_batch_and_no_channels(f, x, w):
    return f.named("conv_2d", [x, w], "7x7xf32"), lambda x, w: (sliding_window_view(x, (3, 2)) * w).sum((2, 3))


@module_test(X, W, "8xf16")
def test_producers_before_the_padding(f, x, w, shift):
    y = f.named("conv_2d_nhwc_hwcf", [f.pad(f.binary("addf", x, shift), *SAME), f.relu(w)], "2x9x8x16xf32", window())
    return y, lambda x, w, shift: nhwc(x + shift, np.maximum(w, 0), SAME)


@module_test(X, "2x9x8x16xf16", "8xf16")
def test_a_weight_gradient_with_producers(f, x, dy, shift):
    operands = [f.pad(f.binary("addf", x, shift), *SAME), f.relu(dy)]
    body = "%a = arith.extf %x0 : f16 to f32; %b = arith.extf %x1 : f16 to f32; %p = arith.mulf %a, %b : f32;"
    dw = f.generic("n h+r w+s c, n h w k -> r s c k", operands, "3x2x8x16xf32", body + "%r = arith.addf %x2, %p : f32")
    return dw, lambda x, dy, shift: np.einsum("nhwcrs,nhwk->rsck", patches(x + shift, SAME), np.maximum(dy, 0))


@module_test("2x6x8xf32", "3x8x4xf32", "8xf32")
def test_a_data_gradient_with_producers(f, dy, w, shift):
    padded = f.generic("n o k, r k c -> n o*2+r c", [f.binary("addf", dy, shift), f.relu(w)], "2x13x4xf32")

    def reference(dy, w, shift):
        taps = (dy + shift) @ np.maximum(w, 0)[:, None]
        return np.einsum("rnoc,roi->nic", taps, np.arange(3)[:, None, None] + np.c_[0:12:2] == np.arange(1, 12))

    return f.slice(padded, [0, 1, 0], [2, 11, 4], "2x11x4xf32"), reference


@module_test(X, W, "8xf16", kernels=["conv"])
def test_a_producer_after_the_padding(f, x, w, shift):
    y = f.named("conv_2d_nhwc_hwcf", [f.binary("addf", f.pad(x, *SAME), shift), w], "2x9x8x16xf32", window())
    return y, lambda x, w, shift: nhwc(np.pad(x, list(zip(*SAME))) + shift, w)


@module_test(X, W, kernels=["conv"])
def test_padding_that_is_not_zero(f, x, w):
    y = f.named("conv_2d_nhwc_hwcf", [f.pad(x, *SAME, number=1.0), w], "2x9x8x16xf32", window())
    return y, lambda x, w: nhwc(x, w, SAME, 1)


@module_test("2x9x8x5xf16", W, kernels=["conv"])
def test_padded_channels(f, x, w):
    padding = [0, 1, 0, 1], [0, 1, 1, 2]
    y = f.named("conv_2d_nhwc_hwcf", [f.pad(x, *padding), w], "2x9x8x16xf32", window())
    return y, lambda x, w: nhwc(x, w, padding)


@module_test("?2x9x8x8xf32", "3x2x8x16xf32")
def test_a_dynamic_batch(f, x, w):
    return f.named("conv_2d_nhwc_hwcf", [x, w], f.zeros("?x7x7x16xf32", f.dim(x, 0)), window()), nhwc


@module_test("2x?10x8x8xf32", "3x2x8x16xf32")
def test_a_dynamic_height_under_a_stride(f, x, w):
    height = f.op(f"affine.apply affine_map<()[h] -> ((h - 2) ceildiv 2)>()[{f.dim(x, 1)}]", "index")
    y = f.named("conv_2d_nhwc_hwcf", [x, w], f.zeros("2x?x4x16xf32", height), window(2))
    return y, lambda x, w: nhwc(x, w)[:, ::2, ::2]


@module_test("2x9x8x8xf32", "3x2x8x8xf32", "288x8xf32", kernels=["conv", "conv", "gemm"])
def test_a_small_network(f, x, w, classes):
    for size in ("2x7x7x8xf32", "2x5x6x8xf32"):
        x = f.relu(f.named("conv_2d_nhwc_hwcf", [x, w], size, window()))
    features = f.collapse(f.pad(x, [0] * 4, [0, 1, 0, 0]), [[0], [1, 2, 3]], "2x288xf32")
    return f.matmul(
        features, classes
    ), lambda x, w, classes: np.maximum(nhwc(np.maximum(nhwc(x, w), 0), w), 0).reshape(2, 240) @ classes[:240]
