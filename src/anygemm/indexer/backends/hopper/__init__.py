"""The indexer's logits in Gluon, for SM90: one persistent, warp-specialised kernel for prefill and paged keys."""
