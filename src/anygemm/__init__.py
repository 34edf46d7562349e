"""Block-scaled FP8 GEMM for any shape, GPU and Python: a pure-Python replacement for DeepGEMM."""

from anygemm.core.activations import SiTU, SwiGLU
from anygemm.core.errors import AnygemmError, ArgumentError, KernelError, SlowPathError
from anygemm.core.formats import Quantized
from anygemm.core.settings import configure, override
from anygemm.experts.activation import activate
from anygemm.experts.layer import moe
from anygemm.experts.permutation import Permuted, permute, unpermute
from anygemm.experts.workspace import moe_workspace_size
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
    "Permuted",
    "Quantized",
    "SiTU",
    "SlowPathError",
    "SwiGLU",
    "activate",
    "configure",
    "dequantize",
    "explain",
    "grouped_linear",
    "linear",
    "moe",
    "moe_workspace_size",
    "override",
    "permute",
    "quantize",
    "unpermute",
]
