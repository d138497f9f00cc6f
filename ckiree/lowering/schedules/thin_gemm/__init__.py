"""`ThinGemm`: a GEMM with few rows, which streams b past the matrix instructions."""
