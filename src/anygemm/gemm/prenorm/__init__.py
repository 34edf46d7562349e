"""The GEMM before a hyper-connection's norm: a thin FP32 projection, with the sum of each row's squares."""
