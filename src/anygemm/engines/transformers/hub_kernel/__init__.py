"""`deep_gemm` in the form of a Hub kernel, for transformers. `metadata.json` holds this file's digest."""

import functools
import importlib

__getattr__ = functools.partial(getattr, importlib.import_module("deep_gemm"))
