"""The Ampere GEMM, for SM80, SM86 and SM89: float tokens times FP8 or FP4 weights, with nothing quantised.

`cp.async` streams both operands through shared memory. Each warp decodes its weights in registers, and they are the
A of `mma.sync`, so tokens come in eights. The order of K within an MMA is free, so a lane takes a run of consecutive
values from each operand, and weights are read in the checkpoint's own layout.

One kernel body serves dense products, with split-K, and the experts of `moe`, whose tokens it gathers and whose
activation it fuses. FP8 tokens are left to the portable back end. Hopper borrows it for few float tokens.
"""
