func.func @main(%a: !torch.vtensor<[32,32],f32>, %b: !torch.vtensor<[32,32],f32>) -> !torch.vtensor<[32,32],f32> {
  %r = torch.aten.mm %a, %b : !torch.vtensor<[32,32],f32>, !torch.vtensor<[32,32],f32> -> !torch.vtensor<[32,32],f32>
  return %r : !torch.vtensor<[32,32],f32>
}
