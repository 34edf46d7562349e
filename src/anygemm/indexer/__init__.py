"""The sparse-attention indexer: its key cache, logits and top-k, and attention over the keys that it chooses."""
