"""Replaces itself with `anygemm.compat`, unless another `deep_gemm` works here. See `anygemm.engines.ownership`."""

from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

# Loaded by path, as an import would run the whole of anygemm before it is known to be wanted.
_ownership = ModuleType("anygemm_ownership")
_ownership.__file__ = str(Path(__file__).parents[3] / "engines" / "ownership.py")
SourceFileLoader(_ownership.__name__, _ownership.__file__).exec_module(_ownership)

# A thread that waited for this import is left holding this module, not its replacement.
__getattr__ = _ownership.hand_over().__getattribute__
