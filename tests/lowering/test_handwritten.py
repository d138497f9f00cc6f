"""Hand-written matrix products, and the producers and consumers that fuse with them."""

import math

import numpy as np

from tests.lowering.handwritten import module_test

A, B, C = "37x24xf32", "24x40xf32", "37x40xf32"


@module_test("37x24xf16", "24x40xf16", C)
def test_accumulating_into_an_argument(f, a, b, c):
    return f.named("matmul", [a, b], c), lambda a, b, c: a @ b + c


@module_test("3x20x24xbf16", "3x40x24xbf16", "40xf32")
def test_a_batch_with_a_transpose_and_a_broadcast_start(f, a, b, bias):
    product = f.named("batch_matmul", [a, f.transpose(b, 0, 2, 1)], f.broadcast(bias, "3x20x40xf32", 0, 1))
    return f.transpose(f.relu(product), 1, 2, 0), lambda a, b, c: np.maximum(a @ b.mT + c, 0).transpose(1, 2, 0)


@module_test("?37x?24xf16", "?24x?40xf16", "?40xf32")
def test_dynamic_shapes(f, a, b, bias):
    return f.relu(f.binary("addf", f.matmul(a, b, "{ck.split_k = 2}"), bias)), lambda a, b, c: np.maximum(a @ b + c, 0)


@module_test("?37x24xf16", "24x40xf16", "37x40xf32")
def test_casts_between_static_and_dynamic_shapes(f, a, b, c):
    product = f.matmul(a, b)
    return f.binary("mulf", f.op(f"tensor.cast {product} : {product.type} to $", C), c), lambda a, b, c: a @ b * c


@module_test("2x3x4x8xf32", "8x5x4x6xf32")
def test_a_contraction_with_several_axes_of_each_kind(f, a, b):
    return f.generic("a b k l, l n k o -> b o a n", [a, b], "3x6x2x5xf32"), lambda a, b: np.einsum(
        "abkl,lnko->boan", a, b
    )


@module_test("4x9x24xf16", "24x40xf16", "5x8xf32")
def test_a_linear_layer_between_reshapes(f, x, w, bias):
    product = f.matmul(f.collapse(f.relu(x), [[0, 1], [2]], "36x24xf16"), w)
    heads = f.binary("addf", f.expand(product, [[0, 1], [2, 3]], "4x9x5x8xf32"), bias)
    return f.transpose(heads, 0, 2, 1, 3), lambda x, w, c: ((np.maximum(x, 0) @ w).reshape(4, 9, 5, 8) + c).swapaxes(
        1, 2
    )


@module_test("140x80xf16", "80x48xf16")
def test_slices_of_the_operands_and_of_the_product(f, a, b):
    product = f.matmul(f.slice(a, [3, 8], [130, 64], "130x64xf16"), f.slice(b, [1, 8], [64, 40], "64x40xf16"))
    left, right = (f.slice(product, [0, first], [130, 17], "130x17xf32") for first in (21, 1))
    return f.binary("subf", left, right), lambda a, b: a[3:133, 8:72] @ (b[1:65, 29:46] - b[1:65, 9:26])


@module_test(A, "24x40xi8", "40xf32", "37x24xi1")
def test_a_mask_on_a_and_dequantised_b(f, a, b, scale, mask):
    kept = f.map(f"%r = arith.select %x1, %x0, {f.constant(0.0, 'f32')} : f32", a, mask)
    weights = f.map("%w = arith.sitofp %x0 : i8 to f32; %r = arith.mulf %w, %x1 : f32", b, scale, element="f32")
    return f.matmul(kept, weights), lambda a, b, scale, mask: (a * mask) @ (b * scale)


@module_test("37x24xf16", "24x40xf16")
def test_producers_that_do_not_keep_zero(f, a, b):
    a, b = (f.binary("addf", each, f.constant(1.0, "f16")) for each in (a, b))
    return f.matmul(a, b), lambda a, b: (a + 1) @ (b + 1)


@module_test(A, B, "9xi64", inputs={2: np.int64([3, 0, 36, 3, 5, 8, 13, 21, 34])})
def test_an_embedding_lookup_on_a(f, a, b, rows):
    indices = "%i = arith.index_cast %x0 : i64 to index; %j = linalg.index 1 : index"
    body = f"{indices}; %r = tensor.extract {a}[%i, %j] : {a.type}"
    return f.matmul(f.generic("m -> m k", [rows], f.empty("9x24xf32"), body), b), lambda a, b, rows: a[rows] @ b


@module_test(A, B)
def test_a_causal_mask_with_a_boolean_result(f, a, b):
    body = (
        "%i = linalg.index 0 : index; %j = linalg.index 1 : index; %seen = arith.cmpi sge, %i, %j : index;"
        f"%large = arith.cmpf ogt, %x0, {f.constant(1.0, 'f32')} : f32; %r = arith.andi %seen, %large : i1"
    )
    return f.map(body, f.matmul(a, b), element="i1"), lambda a, b: np.tril(a @ b > 1)


@module_test(A, B, "f32", "index")
def test_scalar_arguments(f, a, b, alpha, shift):
    whole = f.op(f"arith.index_cast {shift} : index to $", "i32")
    body = f"%s = arith.sitofp {whole} : i32 to f32; %t = arith.mulf %x0, {alpha} : f32; %r = arith.addf %t, %s : f32"
    return f.map(body, f.matmul(a, b)), lambda a, b, alpha, shift: a @ b * alpha + shift


@module_test("37x24xf64", "24x40xf64")
def test_f64_functions_keep_their_precision(f, a, b):
    small = f.binary("mulf", f.matmul(a, b, element="f64"), f.constant(0.21, "f64"))
    result = f.map("%e = math.erf %x0 : f64; %r = math.exp %e : f64", small)
    return result, lambda a, b: np.exp(np.vectorize(math.erf)(a @ b * 0.21))


@module_test("37x24xi8", "24x40xi8")
def test_unsigned_bytes(f, a, b):
    product = f.matmul(a, b, "{cast = #linalg.type_fn<cast_unsigned>}", "i32")
    return product, lambda a, b: a.view(np.uint8).astype(int) @ b.view(np.uint8)


@module_test("37x24xi16", "24x40xi32")
def test_wider_integers(f, a, b):
    return f.matmul(a, b, element="i32"), lambda a, b: a @ b


@module_test("9x24xi8", "24x8xi8", kernels=["reduce"], inputs={0: np.full((9, 24), 100, np.int8)})
def test_products_that_wrap(f, a, b):
    body = "%p = arith.muli %x0, %x1 : i8; %w = arith.extsi %p : i8 to i32; %r = arith.addi %x2, %w : i32"
    return f.generic("m k, k n -> m n", [a, b], "9x8xi32", body), lambda a, b: (a[:, :, None] * b).sum(1)


@module_test(A, "24xf32", kernels=["reduce"])
def test_a_matrix_by_a_vector(f, a, x):
    return f.named("matvec", [a, x], "37xf32"), lambda a, x: a @ x


@module_test(A, B, "40x24xf32", kernels=["gemm"] * 3)
def test_a_gated_layer_with_a_residual(f, x, up, down):
    gate, value = f.matmul(x, up), f.matmul(f.relu(x), up)
    result = f.binary("addf", f.matmul(f.binary("mulf", f.relu(gate), value), down), x)
    return result, lambda x, up, down: (np.maximum(x @ up, 0) * (np.maximum(x, 0) @ up)) @ down + x


@module_test(A, B, kernels=["gemm", "reduce"])
def test_a_product_with_several_uses(f, a, b):
    product = f.matmul(a, b)
    most = f.generic("m n -> n", [product], "40xf32", "%r = arith.maximumf %x0, %x1 : f32")
    results = [f.binary("subf", product, most), product, a, f.dim(product, 1)]
    return results, lambda a, b: (a @ b - (a @ b).max(0, initial=0), a @ b, a, 40)


@module_test("24x24xf32", kernels=["gemm"])
def test_a_product_added_to_its_transpose(f, a):
    product = f.matmul(a, a)
    return f.binary("addf", product, f.transpose(product, 1, 0)), lambda a: a @ a + (a @ a).T


@module_test("9x2xf32", kernels=["gemm", "reduce", "reduce"])
def test_constant_weights_and_a_softmax(f, a):
    product, out = f.matmul(a, f.constant("dense<[[1.0, 0.0], [0.5, 2.0]]>", "2x2xf32")), f.empty("9x2xf32")
    result = f.op(f"linalg.softmax dimension(1) ins({product} : $) outs({out} : $) -> $", out.type)
    return result, lambda a: (powers := np.exp(a @ [[1, 0], [0.5, 2]])) / powers.sum(1, keepdims=True)


@module_test("37x24xi8", B, kernels=["gemm"])
def test_a_producer_that_no_kernel_can_compute(f, a, b):
    nibbles = "%n = arith.trunci %x0 : i8 to i4; %w = arith.extui %n : i4 to i32; %r = arith.sitofp %w : i32 to f32"
    return f.matmul(f.map(nibbles, a, element="f32"), b), lambda a, b: (a & 15) @ b


@module_test(A, B, kernels=["gemm"])
def test_long_chains(f, a, b):
    for _ in range(300):
        a = f.binary("maximumf", a, a)
    product = f.matmul(a, b)
    for _ in range(300):
        product = f.binary("minimumf", product, product)
    return product, lambda a, b: a @ b


@module_test(A, B, *["40xf32"] * 15, kernels=["gemm"])
def test_more_buffers_than_a_kernel_takes(f, a, b, *biases):
    total = f.matmul(a, b)
    for bias in biases:
        total = f.binary("addf", total, bias)
    return total, lambda a, b, *biases: a @ b + sum(biases)


@module_test("?37x24xf32", B)
def test_a_result_of_a_computed_size(f, a, b):
    half = f.op(f"arith.divui {f.dim(a, 0)}, {f.constant(2)} : $", "index")
    return f.matmul(f.slice(a, [1, 0], [half, 24], "?x24xf32"), b), lambda a, b: a[1:19] @ b


@module_test("?37x24xf32", B, kernels=[])
def test_nothing_that_has_a_schedule(f, a, b):
    return f.relu(a), lambda a, b: np.maximum(a, 0)
