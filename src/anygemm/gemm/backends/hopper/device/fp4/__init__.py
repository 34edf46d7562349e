"""FP4 weights, which Hopper's tensor cores cannot read, are expanded to FP8: `in_registers` for up to 48 tokens, and
`in_smem` for more."""
