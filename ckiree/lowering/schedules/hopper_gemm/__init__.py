"""`HopperGemm`: a persistent GEMM on TMA and wgmma."""
