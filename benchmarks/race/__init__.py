"""Race whole vLLM engines on one GPU, with and without anygemm."""
