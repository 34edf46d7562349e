"""What vLLM does with each layer under `anygemm run`, at its default options. The plug-in's own functions decide."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.integers import align
from anygemm.engines.serving import is_blackwell
from anygemm.engines.vllm import experts, linear, sparse, sparse_workloads, warmup, workloads
from anygemm.engines.vllm.deployment import BLOCK, MARLIN, Deployment
from anygemm.engines.vllm.formats import FormatName
from anygemm.engines.vllm.stock_kernels import DEEP_GEMM, runs_in_float, stock_kernel
from anygemm.formats.records import MX_BLOCK
from anygemm.models.layers import BatchedLinear, Experts, Indexer, Layer, Linear, Model, SparseAttention, weights_of
from anygemm.models.planning import Kernels
from anygemm.models.roles import MAMBA_INPUT
from anygemm.models.storage import Storage

MAX_TOKENS = 16384  # The largest batch that vLLM has by default.
NOT_LOADED = "not loaded"  # With no `quant_method`, vLLM builds a layer in floating point, whatever its tensors hold.
_CONTEXT_ROWS = 1 << 17  # MLA runs kv_b on chunks of a cached context.
_MAX_REQUESTS, _MAX_LENGTH, _V4_WINDOW = 1024, 1 << 17, 128
_V4_HEAVY_COMPRESSION = 128
_DEFAULT_ALL_TO_ALL = "allgather_reducescatter"
# For each scheme and `quant_method` whose loader the plug-in hooks.
_FORMATS: dict[tuple[str, str], FormatName] = {
    ("fp8_block", "fp8"): "fp8_block",
    ("fp8_block", "compressed-tensors"): "fp8_block",
    ("fp8_rows", "compressed-tensors"): "fp8_rows",
    ("fp8_rows", "modelopt"): "fp8_rows",
    ("fp8_tensor", "fp8"): "fp8_tensor",
    ("fp8_tensor", "compressed-tensors"): "fp8_tensor",
    ("fp8_tensor", "modelopt"): "fp8_tensor",
    ("mxfp8", "compressed-tensors"): "mxfp8",
    ("mxfp8", "modelopt"): "mxfp8",
    ("mxfp8", "mxfp8"): "mxfp8",
    ("nvfp4", "compressed-tensors"): "nvfp4",
    ("nvfp4", "modelopt"): "nvfp4",
    ("nvfp4", "fp8"): "nvfp4",  # DeepSeek-V4's experts, beside its linear layers in block FP8.
    ("mxfp4", "fp8"): "mxfp4",
    ("mxfp4", "mxfp4"): "mxfp4",
    ("mxfp4", "compressed-tensors"): "compressed_mxfp4",
}
_MOST_QUERIES = 4  # For each request in decode. More speculated tokens need no other kernel.


class Prediction(NamedTuple):
    kernel: str
    workload: workloads.Workload | None = None  # If the plug-in takes the layer.
    refusal: str | None = None  # If the plug-in leaves a layer of a kind that it takes.


def predict(layer: Layer, model: Model, gpu: Device) -> Prediction:
    if not model.method and any(weight.storage.is_quantised for weight in weights_of(layer)):
        return Prediction(NOT_LOADED)
    deployment = Deployment(gpu, model.dtype, model.architecture)
    refusal, workload = None, None
    kernel = stock_kernel(layer, model, gpu) or "not known"
    newest, _, in_oldest = kernel.partition(" (")
    if isinstance(layer, Experts):
        refusal, workload = _decide_experts(layer, model, deployment, newest if deployment.is_weight_only else MARLIN)
    elif isinstance(layer, (Linear, BatchedLinear)) and not runs_in_float(layer):
        refusal, workload = _decide_linear(layer, model, deployment, newest)
    elif isinstance(layer, (Indexer, SparseAttention)):
        refusal, workload = _decide_sparse(layer, model, deployment)
    is_batched = isinstance(workload, workloads.BatchedLinear)
    if workload and not (refusal := refusal or warmup.slow_path(_as_built(workload, model), gpu)):
        is_partial = isinstance(workload, sparse_workloads.WindowAttention) and not workload.has_prefill
        # Only Marlin is replaced.
        exception = f" ({in_oldest}" if in_oldest and deployment.is_weight_only and not is_batched else ""
        return Prediction("anygemm's plug-in" + ", in decode" * is_partial + exception, workload)
    is_replaced = kernel == DEEP_GEMM and not is_blackwell(gpu)
    return Prediction(f"anygemm as {DEEP_GEMM}" if is_replaced else kernel, refusal=refusal and refusal.rstrip("."))


def plug_in_kernels(layer: Layer, model: Model, gpu: Device) -> Kernels:
    """Those that the plug-in would compile for the layer as the server starts."""
    kernels: Kernels = {}
    with settings.scoped(pdl=True):
        workload = predict(layer, model, gpu).workload
        for each in _served_forms(workload, model) if workload else ():
            kernels |= warmup.kernels_at(each, warmup.covering_counts(each, gpu), gpu)
    return kernels


def under_plug_in(model: Model, gpus: Sequence[Device]) -> Model:
    """The model, with no cut scale blocks in the layers that the plug-in loads on each of these GPUs."""

    def restated(layer: Layer) -> Layer:
        if not (isinstance(layer, (Linear, Experts)) and layer.cuts_blocks):
            return layer
        return layer._replace(cuts_blocks=not all(predict(layer, model, gpu).workload for gpu in gpus))

    return model._replace(layers=list(map(restated, model.layers)))


def _served_forms(workload: workloads.Workload, model: Model) -> Iterator[workloads.Workload]:
    """The workload, and those that come with it in a server: also with an FP8 cache, or with speculated tokens."""
    yield workload
    match workload:
        case sparse_workloads.Attention():
            yield replace(workload, has_fp8_cache=True)
        case sparse_workloads.WindowAttention():
            yield replace(workload, top_k=0)
            if workload.has_prefill:  # Only then are the layers taken that attend to all compressed keys.
                yield replace(workload, compression=_V4_HEAVY_COMPRESSION)
        case sparse_workloads.Indexer(tokens, heads=heads, head_size=head_size):
            yield replace(workload, max_queries=_MOST_QUERIES)
            for is_compressed in (False, True):
                yield from workloads.logits(tokens, heads, head_size, _MOST_QUERIES, is_compressed)
        case workloads.BatchedLinear():
            yield _as_built(workload, model)


def _as_built(workload: workloads.Workload, model: Model) -> workloads.Workload:
    """vLLM builds a batch of weights as one linear layer, and the plug-in decides on that."""
    if not isinstance(workload, workloads.BatchedLinear):
        return workload
    sizes = workload.batches * workload.n, workload.k
    return workloads.Linear(workload.max_tokens, *sizes, (BLOCK, BLOCK), model.dtype, has_bias=False)


def takes_attention(model: Model, gpu: Device) -> bool:
    """Whether the plug-in takes each sparse attention layer and each indexer."""
    sparse_layers = (layer for layer in model.layers if isinstance(layer, (Indexer, SparseAttention)))
    return all(predict(layer, model, gpu).workload for layer in sparse_layers)


def untried(model: Model, gpus: Sequence[Device]) -> str | None:
    """What the plug-in takes on these GPUs, and has never served."""
    older = [gpu.name for gpu in gpus if Deployment(gpu).is_weight_only and takes_attention(model, gpu)]
    if model.architecture not in sparse.V4 or not older:
        return None
    return f"On {', '.join(older)}, only this model's layers have been tested in vLLM, and never a whole server"


def _format(storage: Storage, model: Model) -> FormatName | None:
    is_odd_block = storage.scheme == "fp8_block" and storage.block != (BLOCK, BLOCK)
    if is_odd_block or (storage.scheme.startswith("fp8") and storage.inputs == "float"):
        return None
    return _FORMATS.get((storage.scheme, model.method.partition("_")[0]))  # As in "modelopt_fp4".


def _decide_linear(
    layer: Linear | BatchedLinear, model: Model, deployment: Deployment, stock: str
) -> tuple[str | None, workloads.Workload | None]:
    (n, k, storage), is_split = layer.weight, model.tp > 1
    stored = _format(storage, model)
    if isinstance(layer, BatchedLinear):
        facts = linear.LinearFacts((layer.batches * n,), k, deployment, "n" if is_split else None, stored)
        facts = facts._replace(is_batched=model.architecture in sparse.V4, stock_kernel=stock)
        return linear.refusal(facts), workloads.BatchedLinear(MAX_TOKENS, layer.batches, n, k)
    facts = linear.LinearFacts(layer.parts or (n,), k, deployment, layer.split if is_split else None, stored)
    facts = facts._replace(
        is_mamba_input=layer.name.startswith(MAMBA_INPUT.name),
        is_absorbed=layer.name.startswith("kv_b"),
        stock_kernel=stock,
    )
    if refusal := linear.refusal(facts):
        return refusal, None
    return None, workloads.Linear.of(facts, _CONTEXT_ROWS if facts.is_absorbed else MAX_TOKENS, layer.bias)


def _experts_format(layer: Experts, model: Model) -> FormatName | None:
    stored = _format(layer.w13.storage, model)
    if stored != _format(layer.w2.storage, model) or (stored == "fp8_rows" and model.method.startswith("modelopt")):
        return None
    if stored == "compressed_mxfp4" and model.architecture.startswith("KimiK3"):
        return "mxfp4"  # vLLM reads that model's checkpoint so.
    return "gpt_oss" if stored == "mxfp4" and layer.is_interleaved else stored


def _decide_sparse(
    layer: Indexer | SparseAttention, model: Model, deployment: Deployment
) -> tuple[str | None, workloads.Workload]:
    if isinstance(layer, Indexer):
        sizes = _MAX_LENGTH, layer.heads, layer.head_size, layer.top_k
        refusal = sparse.indexer_refusal(sparse.IndexerFacts(deployment, layer.top_k))
        return refusal, sparse_workloads.Indexer(MAX_TOKENS, _MAX_REQUESTS, 1, *sizes)
    if layer.width == layer.value_size:  # DeepSeek-V4's keys are also its values.
        refusal = sparse.window_refusal(sparse.WindowFacts(deployment))
        widths = layer.heads, _V4_WINDOW, layer.top_k
        return refusal, sparse_workloads.WindowAttention(MAX_TOKENS, *widths, has_prefill=deployment.is_weight_only)
    facts = sparse.AttentionFacts(deployment, sizes=(layer.value_size, layer.width - layer.value_size))
    heads = tuple(dict.fromkeys((layer.heads, layer.heads * model.tp)))
    return sparse.attention_refusal(facts), sparse_workloads.Attention(
        MAX_TOKENS, heads, layer.top_k, model.dtype, False
    )


def _decide_experts(
    layer: Experts, model: Model, deployment: Deployment, stock: str
) -> tuple[str | None, workloads.Workload]:
    stored = _experts_format(layer, model)
    intermediate = align(layer.w2.k, MX_BLOCK) if stored == "gpt_oss" else layer.w2.k
    is_data_parallel = model.ep > model.tp
    tokens = MAX_TOKENS * (model.ep if is_data_parallel else 1)
    facts = experts.ExpertsFacts(
        experts.Sizes(tokens, layer.top_k, layer.local, layer.w2.n, intermediate),
        deployment,
        format=stored,
        activation=layer.activation or layer.function,
        tensor_ranks=max(model.tp // model.ep, 1),
        all_to_all=_DEFAULT_ALL_TO_ALL if is_data_parallel else None,
        has_bias=layer.bias,
        is_interleaved=layer.is_interleaved,
        weights_the_input=layer.weights_the_input,
        stock_kernel=stock,
    )
    return experts.refusal(facts), workloads.Experts(facts, layer.total, has_map=model.ep > 1)
