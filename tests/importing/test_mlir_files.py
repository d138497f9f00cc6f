"""Modules in the forms that IREE's users bring."""

import subprocess
from pathlib import Path

import iree.runtime as rt
import numpy as np
import pytest
from iree.compiler.tools.binaries import find_tool
from numpy.lib.stride_tricks import sliding_window_view

import ckiree as ck
from tests.lowering.handwritten import compare
from tests.lowering.linalg_text import Function, sample
from tests.lowering.running import CUDA, build

FOLDER = Path(__file__).parents[1] / "data" / "linalg"
SQUARES = ["32x32xf32"] * 3
CASES = {  # The inputs, the result, and what every kernel must be.
    "conv_dynamic_batch": (
        ["3x10x10x32xf16", "3x3x32x32xf16"],
        lambda x, w: np.einsum("nhwcrs,rsck->nhwk", sliding_window_view(x, (3, 3), (1, 2)), w),
        "conv",
    ),
    "count_as_float": (["8x16xi64"], lambda x: x.sum(1), "reduce"),
    "keepdim_sum": (["64x256xf32"], lambda x: x.sum(1, keepdims=True), "reduce"),
    "matmul_in_loop": (["64x64xf32"] * 2, lambda a, b: a @ b @ b @ b, "gemm"),
    "no_arguments": ([], lambda: 6.0, "reduce"),
    "quantized_matmul": (["256x512xi8", "512x256xi8"], lambda a, b: (a - 3.0) @ (b + 5.0), ("gemm", "reduce")),
    "sum_and_squares": (["16x300xf32"], lambda x: (x.sum(1), (x * x).sum(1)), "reduce"),
    "sum_dynamic_rows": (["5x64xf32"], lambda x: x.sum(1), "reduce"),
    "torch_dialect": (SQUARES[:2], np.matmul, "gemm"),
    "two_matmuls": (["64x64xf32"] * 2, lambda a, b: a @ b @ b, "gemm"),
    "util_func": (SQUARES, lambda a, b, c: a @ b + c, "gemm"),
}


def samples(*types):
    return [sample(each, seed) for seed, each in enumerate(types)]


def launched(kernel):
    return [each.name.partition("_")[0] for each in kernel.manifest.direct.launches]


@pytest.mark.parametrize("target", ["cpu", CUDA])
@pytest.mark.parametrize("name", CASES)
def test_our_kernels_do_it_all(name, target):
    types, reference, kinds = CASES[name]
    kernel = ck.compile(FOLDER / f"{name}.mlir", target=target)
    compare(kernel, samples(*types), reference)
    if target == "cpu":
        assert all(each.startswith(kinds) for each in launched(kernel))
        assert name != "quantized_matmul" or "gemm" in launched(kernel)


def test_a_count_becomes_a_float_in_cdna_assembly():
    x = np.arange(128).reshape(8, 16) ** 5 * (-1) ** np.arange(8)[:, None]
    compare(build((FOLDER / "count_as_float.mlir").read_text(), "gfx942"), [x], lambda x: x.sum(1))


def test_an_assertion_stops_a_call():
    kernel = ck.compile(FOLDER / "assertion.mlir")
    compare(kernel, samples("4x32xf32", "32x32xf32"), np.matmul)
    with pytest.raises(ck.CkireeError, match="at most 4 rows"):
        kernel(*samples("5x32xf32", "32x32xf32"))


def test_each_public_function_can_be_called(tmp_path):
    ck.compile(FOLDER / "two_public_functions.mlir").save(tmp_path / "k.vmfb")
    functions = ck.load(tmp_path / "k.vmfb").functions
    assert list(functions) == ["rows", "product"]
    compare(functions["rows"], samples("5x64xf32"), lambda x: x.sum(1))
    compare(functions["product"], samples(*SQUARES), lambda a, b, c: a @ b + c)


def test_weights_come_from_an_archive(tmp_path):
    path, archive = FOLDER / "external_parameter.mlir", tmp_path / "weights.irpa"
    *inputs, w = samples(*SQUARES)
    for weights, given in ((w, archive), (-w, f"model={archive}")):
        rt.save_archive_file({"w": weights}, archive)
        compare(ck.compile(path, weights=given), inputs, lambda a, c: a @ weights + c)
    with pytest.raises(ck.ArgumentError, match="needs the parameter 'model::w'"):
        ck.compile(path)
    rt.save_archive_file({"w": w[:3]}, archive)
    with pytest.raises(ck.CompileError, match="needs 4096 bytes, and its data has 384"):
        ck.compile(path, weights=archive)


@pytest.mark.parametrize("side", [4, 32])
def test_weights_come_from_a_resource(side):
    f = Function(f"3x{side}xf32")
    a, w = samples(f"3x{side}xf32", f"{side}x{side}xf32")
    text = f.text(f.matmul(f.arguments[0], f.constant("dense_resource<blob>", f"{side}x{side}xf32")))
    blob = f'\n{{-# dialect_resources: {{builtin: {{blob: "0x04000000{w.tobytes().hex()}"}}}} #-}}'
    compare(ck.compile(text + blob), [a], lambda a: a @ w)
    with pytest.raises(ck.CompileError, match="has no data"):
        ck.compile(text)


@pytest.mark.parametrize("name, flags", [("fences.mlir", []), ("fences.mlirbc", ["--emit-mlir-bytecode"])])
def test_what_irees_input_passes_print(tmp_path, name, flags):
    command = [find_tool("iree-compile"), FOLDER / "torch_dialect.mlir", "--compile-to=input", *flags]
    subprocess.run([*command, "-o", tmp_path / name], check=True)
    assert b"fence" in (tmp_path / name).read_bytes()
    kernel = ck.compile(tmp_path / name)
    compare(kernel, samples(*SQUARES[:2]), np.matmul)
    assert launched(kernel) == ["gemm"]


def test_a_fused_multiply_add_is_a_product():
    f = Function("9x16xf32", "16x8xf32")
    kernel = ck.compile(
        f.text(f.generic("m k, k n -> m n", f.arguments, "9x8xf32", "%r = math.fma %x0, %x1, %x2 : f32"))
    )
    compare(kernel, samples("9x16xf32", "16x8xf32"), np.matmul)
    assert launched(kernel) == ["gemm"]


def test_weights_with_a_scale_for_each_group_are_a_product():
    types = ("40x4x16xf32", "24x4x16xi8", "24x4xf32", "24x4xf32")
    body = (
        "%w = arith.sitofp %x1 : i8 to f32; %d = arith.subf %w, %x2 : f32; %s = arith.mulf %d, %x3 : f32; "
        "%p = arith.mulf %x0, %s : f32; %r = arith.addf %x4, %p : f32"
    )
    f = Function(*types)
    kernel = ck.compile(f.text(f.generic("m g k, n g k, n g, n g -> m n", f.arguments, "40x24xf32", body)))
    compare(kernel, samples(*types), lambda a, w, z, s: np.einsum("mgk,ngk->mn", a, (w - z[..., None]) * s[..., None]))
    assert "gemm" in launched(kernel) and "reduce" not in launched(kernel)


def test_a_convolution_with_zero_points_is_a_convolution():
    f = Function(*(types := ("2x6x6x8xi8", "3x3x8x16xi8")))
    operands = [*f.arguments, f.constant(3, "i32"), f.constant(-5, "i32")]
    kernel = ck.compile(f.text(f.named("conv_2d_nhwc_hwcf_q", operands, "2x4x4x16xi32")))

    def reference(x, w):
        return np.einsum("nhwcrs,rsck->nhwk", sliding_window_view(x - 3.0, (3, 3), (1, 2)), w + 5.0)

    compare(kernel, samples(*types), reference)
    assert "conv" in launched(kernel) and "reduce" not in launched(kernel)


def test_a_product_in_a_long_loop_has_a_schedule():
    f = Function("8x8xf32", "8x8xf32")
    kernel = ck.compile(f.text(f.loop(99, f.arguments[:1], lambda _, h: [f.matmul(h, f.arguments[1])])))
    turn = np.roll(np.eye(8, dtype=np.float32), 1, 0)
    compare(kernel, [sample("8x8xf32", 0), turn], lambda a, b: a @ np.linalg.matrix_power(b, 99))
    assert len(kernel.manifest.schedules) == 1
