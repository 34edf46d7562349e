"""The indexer's logits in plain Triton, for any GPU, any shape and every format."""
