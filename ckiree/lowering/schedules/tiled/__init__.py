"""`TiledGemm`: Composable Kernel's GEMM, on any GPU."""
