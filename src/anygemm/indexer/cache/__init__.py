"""The paged cache of the indexer's keys: storing them by slot, and gathering them back."""
