"""The kernel. Start at `kernels.py`; the docstring of the package above has a map of the files."""
