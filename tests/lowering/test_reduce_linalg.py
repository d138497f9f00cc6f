"""Hand-written modules, whose producers and consumers fuse into the reduction's kernel."""

import numpy as np

from tests.lowering.reducing import build, everywhere

WEIGHTED_NORM = """
#all = affine_map<(m, r) -> (m, r)>
#row = affine_map<(m, r) -> (m)>
#one = affine_map<(m) -> (m)>
func.func @main(%x: tensor<37x1001xf16>, %y: tensor<1001x37xf32>, %w: tensor<1001xf32>, %b: tensor<37xf32>)
    -> tensor<37xf32> {
  %empty = tensor.empty() : tensor<37x1001xf32>
  %terms = linalg.generic {
      indexing_maps = [#all, affine_map<(m, r) -> (r, m)>, affine_map<(m, r) -> (r)>, #all],
      iterator_types = ["parallel", "parallel"]}
      ins(%x, %y, %w : tensor<37x1001xf16>, tensor<1001x37xf32>, tensor<1001xf32>) outs(%empty : tensor<37x1001xf32>) {
    ^bb0(%xs: f16, %ys: f32, %ws: f32, %unused: f32):
      %wide = arith.extf %xs : f16 to f32
      %difference = arith.subf %wide, %ys : f32
      %square = arith.mulf %difference, %difference : f32
      %term = arith.mulf %square, %ws : f32
      linalg.yield %term : f32
  } -> tensor<37x1001xf32>
  %sums = linalg.reduce { arith.addf } ins(%terms : tensor<37x1001xf32>) outs(%b : tensor<37xf32>) dimensions = [1]
  %roots = linalg.generic {indexing_maps = [#one, #one], iterator_types = ["parallel"]}
      ins(%sums : tensor<37xf32>) outs(%b : tensor<37xf32>) {
    ^bb0(%sum: f32, %unused: f32):
      %root = math.sqrt %sum : f32
      linalg.yield %root : f32
  } -> tensor<37xf32>
  return %roots : tensor<37xf32>
}
"""

SLICED_AND_RESHAPED = """
func.func @main(%x: tensor<20x9x70xf32>, %start: tensor<5x12xf32>) -> tensor<12x5xf32> {
  %slice = tensor.extract_slice %x[1, 2, 3] [6, 7, 60] [3, 1, 1] : tensor<20x9x70xf32> to tensor<6x7x60xf32>
  %rows = tensor.collapse_shape %slice [[0, 1], [2]] : tensor<6x7x60xf32> into tensor<42x60xf32>
  %split = tensor.expand_shape %rows [[0], [1, 2]] output_shape [42, 5, 12] : tensor<42x60xf32> into tensor<42x5x12xf32>
  %most = linalg.reduce { arith.maximumf } ins(%split : tensor<42x5x12xf32>) outs(%start : tensor<5x12xf32>)
      dimensions = [0]
  %empty = tensor.empty() : tensor<12x5xf32>
  %result = linalg.transpose ins(%most : tensor<5x12xf32>) outs(%empty : tensor<12x5xf32>) permutation = [1, 0]
  return %result : tensor<12x5xf32>
}
"""

POOLING = """
func.func @main(%x: tensor<2x11x11x8xf32>, %start: tensor<2x5x5x8xf32>) -> tensor<2x5x5x8xf32> {
  %window = tensor.empty() : tensor<3x3xf32>
  %sums = linalg.pooling_nhwc_sum {strides = dense<2> : tensor<2xi64>, dilations = dense<1> : tensor<2xi64>}
      ins(%x, %window : tensor<2x11x11x8xf32>, tensor<3x3xf32>) outs(%start : tensor<2x5x5x8xf32>)
      -> tensor<2x5x5x8xf32>
  return %sums : tensor<2x5x5x8xf32>
}
"""


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(0, 9, shape).astype(dtype)


def check(module, inputs, expected, target):
    kernel = build(module, target)
    assert all(launch.name.startswith("reduce") for launch in kernel.manifest.direct.launches)
    np.testing.assert_allclose(kernel(*inputs, out=np.full(expected.shape, np.nan, np.float32)), expected, rtol=1e-6)


@everywhere
def test_several_loads_a_start_and_a_consumer(target):
    x, y, w, b = inputs = integers(37, 1001, dtype=np.float16), integers(1001, 37), integers(1001), integers(37)
    check(WEIGHTED_NORM, inputs, np.sqrt((x - y.T) ** 2 @ w + b), target)


@everywhere
def test_slices_reshapes_and_a_transposed_result(target):
    x, start = inputs = np.random.default_rng(0).random((20, 9, 70), np.float32), integers(5, 12) / 7
    check(SLICED_AND_RESHAPED, inputs, np.maximum(x[1:19:3, 2:, 3:63].max((0, 1)).reshape(5, 12), start).T, target)


@everywhere
def test_overlapping_windows(target):
    x, start = inputs = integers(2, 11, 11, 8), integers(2, 5, 5, 8)
    check(POOLING, inputs, start + sum(x[:, i : i + 9 : 2, j : j + 9 : 2] for i in range(3) for j in range(3)), target)
