"""Device-side pieces that kernels share. Importing a module of this package imports Triton."""
