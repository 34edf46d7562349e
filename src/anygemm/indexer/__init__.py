"""The indexer of sparse attention, which scores the keys for each query and picks the top k.

This folder computes the logits. `cache` stores and gathers the keys, and `selection` finds the top k.
"""
