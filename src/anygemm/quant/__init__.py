"""Quantising, dequantising, and bringing operands into the form that the GEMM kernels read."""
