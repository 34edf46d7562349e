"""The cost model fitted to timings on an H200.

`python -m benchmarks.tune` scores and refits it. `overflow_factor` was set apart from the fit, on masked shapes with 14
to 38 rows an expert. So were the weight-only and MXFP8 times and that of 128x224, from dense products of a single wave.
So was `half_tile_share`, on 36 shapes whose tile it decides: the saved timings are of clusters that skip no MMAs.
"""

from anygemm.gemm.backends.hopper.heuristics.cost_model import (
    CostModel,
    DenseCosts,
    GroupedCosts,
    MemoryCosts,
    TileCosts,
)

H200 = CostModel(
    card="H200",
    # These follow the bytes that cross shared memory, not the work of the tensor cores.
    k_block_times={
        "fp8 64x16 swap-AB": 0.107,
        "fp8 64x32 swap-AB": 0.137,
        "fp8 64x32": 0.128,
        "fp8 64x64": 0.163,
        "fp8 64x96": 0.197,
        "fp8 64x128": 0.26,
        "fp8 128x64": 0.259,
        "fp8 128x96": 0.316,
        "fp8 128x128": 0.373,
        "fp8 128x160": 0.443,
        "fp8 128x192": 0.508,
        "fp8 128x224": 0.62,
        "fp8 128x256": 0.681,
        # Only for weights with a scale for each row. Those make every tile about half as slow again, which none of
        # these times includes, so this one is relative to the others.
        "fp8 256x128": 0.63,
        "fp4 128x48 swap-AB": 0.90,
        "folded 128x32 swap-AB": 0.78,
        "fp4 64x128": 0.40,
        "fp4 128x128": 0.63,
        "fp4 256x128": 1.04,
        # Decoding bounds the tiles of 64 tokens. A K block has 256, 128 or 64 values, by `MainloopSpec`.
        "weight-only 128x64 swap-AB": 1.04,
        "weight-only 128x128 swap-AB": 0.76,
        "weight-only 256x64 swap-AB": 1.04,
        "weight-only 256x128 swap-AB": 1.47,
        "weight-only 128x256 swap-AB": 0.60,
        "mxfp8 128x64 swap-AB": 0.68,
        "mxfp8 128x128 swap-AB": 0.91,
        "mxfp8 256x64 swap-AB": 1.25,
        "mxfp8 256x128 swap-AB": 0.86,
        "mxfp8 128x256 swap-AB": 0.68,
    },
    memory=MemoryCosts(bytes_per_us=3.9e6, sm_bytes_per_us=9.6e4),
    tile=TileCosts(
        fixed_time=0.045,
        element_time=0.594 / 16384,
        odd_width_factor=1.12,
        stacked_factor=2,
        last_store_time=0.64 / 16384,
        one_warpgroup_share=0.76,
        expansion_share=0.56,
    ),
    dense=DenseCosts(sharpness=4, split_k_time=0.43, split_k_byte_time=1.96 / 65536),
    grouped=GroupedCosts(
        sharpness=6,
        tail_share=0.1,
        multicast_factor=0.98,
        half_tile_share=0.87,
        swap_ab_factor=0.99,
        overflow_factor=0.3,
        activation_time=2.5,
    ),
)
