"""Block-scaled FP8 GEMM for any shape, GPU and Python: a pure-Python replacement for DeepGEMM."""

import torch as _torch

from anygemm import nn
from anygemm.attention.functions import Attended, sparse_attention
from anygemm.attention.latent.functions import gather_latent, store_latent
from anygemm.core.activations import GeGLU, SiTU, SwiGLU, Ungated
from anygemm.core.errors import AnygemmError, ArgumentError, KernelError, SlowPathError
from anygemm.core.formats import Quantized
from anygemm.core.settings import configure, override
from anygemm.engines import hooks as _engine_hooks
from anygemm.experts.activation import activate
from anygemm.experts.layer import moe
from anygemm.experts.parallel.group import Dispatched, ExpertGroup
from anygemm.experts.permutation import Permuted, permute, unpermute
from anygemm.experts.router import route
from anygemm.experts.workspace import moe_workspace_size
from anygemm.formats.functions import dequantize, quantize
from anygemm.formats.records import Format
from anygemm.formats.sharding import shard
from anygemm.gemm.functions import linear
from anygemm.gemm.grouped import grouped_linear
from anygemm.gemm.k_grouped import k_grouped_linear
from anygemm.gemm.preparation import Prepared, prepare
from anygemm.indexer.cache.functions import gather_keys, store_keys
from anygemm.indexer.logits import indexer_logits, paged_indexer_logits
from anygemm.indexer.selection.functions import indexer_topk, paged_indexer_topk, select_topk
from anygemm.runtime.explanation import Explanation, explain

__version__ = "0.1.0"

# `torch.load` builds only the classes that it was told are safe.
_torch.serialization.add_safe_globals([Attended, Permuted, Prepared, Quantized])

_engine_hooks.install()

__all__ = [
    "AnygemmError",
    "ArgumentError",
    "Attended",
    "Dispatched",
    "ExpertGroup",
    "Explanation",
    "Format",
    "GeGLU",
    "KernelError",
    "Permuted",
    "Prepared",
    "Quantized",
    "SiTU",
    "SlowPathError",
    "SwiGLU",
    "Ungated",
    "activate",
    "configure",
    "dequantize",
    "explain",
    "gather_keys",
    "gather_latent",
    "grouped_linear",
    "indexer_logits",
    "indexer_topk",
    "k_grouped_linear",
    "linear",
    "moe",
    "moe_workspace_size",
    "nn",
    "override",
    "paged_indexer_logits",
    "paged_indexer_topk",
    "permute",
    "prepare",
    "quantize",
    "route",
    "select_topk",
    "shard",
    "sparse_attention",
    "store_keys",
    "store_latent",
    "unpermute",
]
