"""Plain Triton, for every GPU."""
