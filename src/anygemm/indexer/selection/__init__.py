"""Exact top-k selection, from logits or straight from queries."""
