"""Sparse attention on SM90: a persistent kernel of three warpgroups. Gathering keys from L2 bounds it.

A tile is up to 64 heads of one token, over one split of its keys. It goes through them in blocks of 64.
In a prompt with few heads, a tile has several tokens instead, as `union.py` explains.

    Warpgroup   Work
    scorer      Scores, the online softmax, and the first 256 columns of the output.
    partner     The other 256 columns. Each thread gets its probabilities from the same thread of the scorer.
    producer    Gathers queries and keys into shared memory, and converts FP8 records to BF16 on the way.

Shared memory holds the queries and two stages of keys, which are also the values.
"""
