"""Sparse MLA attention: each token attends to the slots of a latent cache that were chosen for it."""
