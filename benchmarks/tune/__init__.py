"""Time the Hopper GEMM's configurations on a card, and fit the cost model that chooses among them."""
