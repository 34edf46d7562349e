"""The indexer's logits in Gluon, for SM90."""
