"""The back end in plain Triton: any strides, on SM80 and later and on AMD."""
