func.func @main(%x: tensor<64x256xf32>) -> tensor<64x1xf32> {
  %c = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<64x1xf32>
  %z = linalg.fill ins(%c : f32) outs(%e : tensor<64x1xf32>) -> tensor<64x1xf32>
  %r = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i, 0)>], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<64x256xf32>) outs(%z : tensor<64x1xf32>) {
  ^bb0(%v: f32, %o: f32):
    %s = arith.addf %v, %o : f32
    linalg.yield %s : f32
  } -> tensor<64x1xf32>
  return %r : tensor<64x1xf32>
}
