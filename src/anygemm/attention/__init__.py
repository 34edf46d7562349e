"""Sparse MLA attention: each token attends to the slots of a latent cache that were chosen for it.

It takes those slots as plain indices, and knows nothing of the indexer that chose them. `checks.py` checks the tensors,
`caches.py` and `problem.py` describe a call, `backend.py` says what a back end answers, and `backends` lists them.
`latent` writes and reads a cache's FP8 records.
"""
