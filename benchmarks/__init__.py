"""Benchmarks that are run from a checkout and are not in the wheel. README.md lists them."""
