"""The SM90 GEMM: one persistent, warp-specialised kernel, into which a tile scheduler and an epilogue plug.

It is written in Gluon, which supplies the language, the tensor layouts and the compiler. Barriers, TMA, `wgmma` and the
warp roles are inline PTX from `anygemm.primitives`, on shared memory that the kernel lays out itself. A and B are the
MMA's operands: the tokens and the weights, or the reverse with swap-AB.

Warp roles, in the order of the warps in a CTA:

    Warps    Role            Work
    4 or 8   consumers       MMAs, FP32 promotion and the epilogue. Each warpgroup takes 64 rows of a subtile.
    1        TMA producer    Loads A and B into the pipeline's stages.
    1        A's scales      Copies them into the same stages.
    1        B's scales      The same. With FP4 expanded in shared memory, it loads the packed weights instead.
                             With weight-only formats, it only gathers. With folded scales, it copies the tokens too.
    1        scheduler       Grouped: reads the layout, and queues tiles for the others. Dense: prefetches weights.
    0 to 8   expanders       With FP4 weights and many tokens, expand the weights to FP8 in shared memory.

The host's files:

    backend.py                             What the back end refuses and needs.
    dense.py, grouped.py, k_grouped.py     From a problem to a launch, with `launch.py` for what they share.
    streaming.py                           The launch of a second, simpler kernel: `linear` on up to 8 float tokens.
    weight_only.py                         For float tokens, the choice between this kernel and Ampere's.
    heuristics/                            The candidate kernels, the cost model, and the choice of a `HopperConfig`.
    spec/                                  The compile-time `KernelSpec`: tile, formats, warps and shared memory.
    arguments.py                           The run-time arguments.

The kernel's files under `device`. The first five are the main loop, in the order in which to read them:

    kernels.py       The entry points, and which warp takes which role.
    producer.py      The producers' loops over tiles and K blocks.
    consumer.py      The consumers' loops.
    mma/             One K block in FP8 or in BF16.
    epilogues.py     TMA, direct and transposed stores, the fused activation, and weight-only stores.
    pipeline.py      Full and empty barriers, and the addresses in a stage.
    schedulers/      The dense, grouped and K-grouped tile schedulers.
    loads/           TMA boxes, scales, gathered and reordered tokens, prefetches, early loads and K-grouped maps.
    split_k.py       The reduction within a cluster.
    fp4/             Expanding FP4 weights to FP8, in registers or in shared memory, and FP4 or MXFP8 to BF16.
    streaming.py     The kernel for a few float tokens, which shares nothing with the others.
"""
