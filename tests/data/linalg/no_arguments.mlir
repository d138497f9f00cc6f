func.func @main() -> tensor<f32> {
  %x = arith.constant dense<[1.0, 2.0, 3.0]> : tensor<3xf32>
  %z = arith.constant dense<0.0> : tensor<f32>
  %r = linalg.reduce { arith.addf } ins(%x : tensor<3xf32>) outs(%z : tensor<f32>) dimensions = [0]
  return %r : tensor<f32>
}
