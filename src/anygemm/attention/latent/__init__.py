"""A latent cache of FP8 records: storing rows by slot, and gathering them back."""
