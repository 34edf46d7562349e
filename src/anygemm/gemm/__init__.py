"""Dense block-scaled FP8 GEMM."""
