"""The portable back end, in plain Triton."""
