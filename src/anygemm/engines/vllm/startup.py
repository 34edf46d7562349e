"""The plug-in's course in a worker: decide as layers are built, compile as they load, and wait at the first call."""

import functools
import time
from pathlib import Path
from typing import Any

import torch

from anygemm.core import settings
from anygemm.core.device import Device
from anygemm.core.processes import default_workers
from anygemm.engines.vllm import PLUG_IN, releases, sparse, warmup
from anygemm.engines.vllm.background import BackgroundCompiler
from anygemm.engines.vllm.deployment import Deployment
from anygemm.engines.vllm.releases import logger
from anygemm.engines.vllm.summary import summarise
from anygemm.engines.vllm.workloads import Workload, logits
from anygemm.models.planning import Kernels
from anygemm.runtime import sources
from anygemm.runtime.backends import describe_device

decisions: dict[str, list[tuple[str, str | None]]] = {"linear": [], "MoE": []}  # Since the last summary.
unused: set[str] = set()  # Taken layers whose weights have not reached us. A model may drop or dequantise one.
compilers: list[BackgroundCompiler] = []  # Not yet waited for.

_requested: set[Workload] = set()
_probed: list[str | None] = []  # Empty before the first kernel has been tried, and then its failure or None.
_failures: set[str] = set()
_set_up_for: Any = None  # The configuration of the last model with a layer that was taken.


def current_gpu() -> Device:
    return describe_device(torch.device("cuda", torch.cuda.current_device()))


def describe_deployment() -> Deployment:
    config = releases.current_config()
    offload, model = config.offload_config, config.model_config
    gpu, arch = current_gpu(), settings.current().arch
    return Deployment(
        gpu._replace(name=f"SM{arch}", arch=arch) if arch and arch < gpu.capability else gpu,
        model.dtype,
        architecture=next(iter(model.architectures), ""),
        is_offloaded=bool(offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size),
        shares_weights=releases.shares_weights(config),
    )


def decide(kind: str, name: str, refusal: str | None, workload: Workload | None) -> bool:
    """Record whether a layer is taken. One with no refusal is still left if its kernels cannot run at full speed."""
    if refusal is None:
        assert workload is not None
        refusal = prepare(name, workload)
    decisions.setdefault(kind, []).append((name, refusal))
    return refusal is None


def prepare(name: str, workload: Workload) -> str | None:
    """Start to compile its kernels, or say why they cannot run at full speed."""
    try:
        refusal = _obstacle(workload)
        if refusal is None and (config := releases.current_config()) is not _set_up_for:
            _set_up(config)
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        return blame(name, error)
    return refusal


def blame(name: str, error: Exception) -> str:
    """The refusal of a layer whose description or kernels have raised."""
    reason = f"preparing them raised {type(error).__name__}"
    if reason not in _failures:
        logger.warning("anygemm could not take %s", name, exc_info=error)
    _failures.add(reason)
    return reason


def compile_soon(workload: Workload) -> None:
    if workload not in _requested:
        if not (compilers and compilers[-1].is_open):
            ranks = min(releases.current_config().parallel_config.world_size_across_dp, torch.cuda.device_count())
            compilers.append(BackgroundCompiler(max(default_workers() // max(ranks, 1), 1)))
        _requested.add(workload)
        compilers[-1].add(workload, current_gpu())


def compile_logits() -> None:
    """For an indexer that stays the engine's. It calls `deep_gemm`, whether or not it finds nvcc."""
    config = releases.current_config()
    model, speculation = config.model_config.hf_text_config, config.speculative_config
    heads, head_size = getattr(model, "index_n_heads", None), getattr(model, "index_head_dim", None)
    if config is _set_up_for and heads and head_size:
        tokens = config.scheduler_config.max_num_batched_tokens
        most = 1 + (speculation.num_speculative_tokens if speculation else 0)
        for workload in logits(tokens, heads, head_size, most, releases.COMPRESSES_LOGITS):
            compile_soon(workload)


def finish_loading() -> None:
    kept = {kind: [layer for layer in layers if layer[0] not in unused] for kind, layers in decisions.items()}
    logger.info_once(summarise(releases.NAME, kept))
    unused.clear()
    for layers in decisions.values():
        layers.clear()
    for compiler in compilers:
        compiler.close()


def load_kernels() -> None:
    """The first forward pass profiles memory. By then every model is loaded, and no graph has been captured."""
    began, gpu = time.monotonic(), current_gpu()
    kernels: Kernels = {}
    try:
        while compilers:
            for workload, counts in compilers.pop().wait().items():
                kernels |= warmup.kernels_at(workload, counts or warmup.covering_counts(workload, gpu), gpu)
        warmup.load(kernels)
    except Exception:  # noqa: BLE001 - the call that needs such a kernel falls back to another.
        logger.warning("anygemm could not load all its kernels ahead", exc_info=True)
    else:
        logger.info_once(
            f"anygemm loaded {len(kernels)} kernels, and waited {time.monotonic() - began:.1f} s for them."
        )


@functools.cache
def _obstacle(workload: Workload) -> str | None:
    settings.assign(pdl=True)
    if reason := next(filter(None, _probed), None) or warmup.slow_path(workload, current_gpu()):
        return reason.rstrip(".")
    compile_soon(workload)
    if not _probed:
        _probe(workload)
    return _probed[0]


def _probe(workload: Workload) -> None:
    """Load one GEMM now. If this Triton or this driver cannot, no weight has yet been laid out for us."""
    gpu = current_gpu()
    kernels = warmup.kernels_at(workload, [workload.max_tokens], gpu)
    largest = max(kernels, key=lambda variant: kernels[variant][0].shared_memory)
    try:
        warmup.load({largest: kernels[largest]})
    except Exception as error:  # noqa: BLE001 - it leaves every layer to the engine.
        _probed.append(blame("any layer", error))
    else:
        _probed.append(None)


def _set_up(config: Any) -> None:
    """For a model with a layer that is taken."""
    global _set_up_for
    # Its graphs call our op, so neither stock's cached graphs nor those of another anygemm may stand in for them.
    # `weight_only` decides the layout of MXFP8's scales, which the graphs assert.
    releases.compile_factors[PLUG_IN.switch.name] = lambda: (
        sources.DIGEST,
        sorted(_failures),
        settings.current().weight_only,
    )
    if (folder := config.compilation_config.cache_dir) and Path(folder).name != "anygemm":
        config.compilation_config.cache_dir = str(Path(folder, "anygemm"))  # A folder of the user's has no key.
    deployment = describe_deployment()
    is_known_sparse = deployment.architecture in sparse.ARCHITECTURES
    if is_known_sparse and deployment.is_weight_only:
        from anygemm.primitives import software_casts

        software_casts.install()  # The engine's own kernels quantise the indexer's queries and fill the caches.
    _set_up_for = config
    if not (is_known_sparse or deployment.is_weight_only):
        compile_logits()
