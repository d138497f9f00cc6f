func.func @main(%a: tensor<?x32xf32>, %b: tensor<32x32xf32>) -> tensor<?x32xf32> {
  %i0 = arith.constant 0 : index
  %i4 = arith.constant 4 : index
  %n = tensor.dim %a, %i0 : tensor<?x32xf32>
  %ok = arith.cmpi ule, %n, %i4 : index
  cf.assert %ok, "at most 4 rows"
  %c = arith.constant 0.0 : f32
  %e = tensor.empty(%n) : tensor<?x32xf32>
  %z = linalg.fill ins(%c : f32) outs(%e : tensor<?x32xf32>) -> tensor<?x32xf32>
  %r = linalg.matmul ins(%a, %b : tensor<?x32xf32>, tensor<32x32xf32>) outs(%z : tensor<?x32xf32>) -> tensor<?x32xf32>
  return %r : tensor<?x32xf32>
}
