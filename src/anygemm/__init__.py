"""Block-scaled FP8 GEMM for any shape, GPU and Python: a pure-Python replacement for DeepGEMM."""

from anygemm.core.activations import SiTU, SwiGLU
from anygemm.core.errors import AnygemmError, ArgumentError, KernelError, SlowPathError
from anygemm.core.formats import Quantized
from anygemm.core.settings import configure, override
from anygemm.gemm.functions import linear
from anygemm.gemm.grouped import grouped_linear
from anygemm.quant.functions import dequantize, quantize
from anygemm.runtime.explanation import Explanation, explain

__version__ = "0.1.0"

__all__ = [
    "AnygemmError",
    "ArgumentError",
    "Explanation",
    "KernelError",
    "Quantized",
    "SiTU",
    "SlowPathError",
    "SwiGLU",
    "configure",
    "dequantize",
    "explain",
    "grouped_linear",
    "linear",
    "override",
    "quantize",
]
