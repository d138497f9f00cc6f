func.func @main(%x: tensor<8x16xi64>) -> tensor<8xf32> {
  %c = arith.constant 0 : i64
  %e = tensor.empty() : tensor<8xi64>
  %z = linalg.fill ins(%c : i64) outs(%e : tensor<8xi64>) -> tensor<8xi64>
  %r = linalg.reduce { arith.addi } ins(%x : tensor<8x16xi64>) outs(%z : tensor<8xi64>) dimensions = [1]
  %f = arith.sitofp %r : tensor<8xi64> to tensor<8xf32>
  return %f : tensor<8xf32>
}
