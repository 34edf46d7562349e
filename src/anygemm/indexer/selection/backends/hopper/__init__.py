"""Top-k on SM90: a histogram finds the k-th logit's bin, and only the few logits in that bin are compared."""
