"""Sparse attention in plain Triton, for any GPU, any shape and any strides."""
