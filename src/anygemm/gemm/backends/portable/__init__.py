"""The back end in plain Triton, for SM80 and later and for AMD."""
