"""Formats of quantised tensors: their records, quantising, converting and sharding."""
