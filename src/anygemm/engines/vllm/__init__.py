"""vLLM 0.26 to 0.36, and its fork Aphrodite, which has its own name in each variable and makes no check for nvcc."""

from pathlib import Path

from anygemm.core.dtypes import FP8
from anygemm.core.integers import align
from anygemm.engines.nvcc import NvccCheck
from anygemm.engines.record import BatchInvariance, Engine, Environment, Limits, PlugIn, Switch, WarmUp
from anygemm.engines.vllm import nvcc
from anygemm.engines.vllm.deployment import AMPERE_TO_HOPPER
from anygemm.models.layouts import EXPERT_ALIGNMENT, ExpertRows, Layouts, Logits, worst_case_rows

PLUG_IN = PlugIn(
    Switch("ANYGEMM_VLLM_PLUGIN", True, "vLLM keeps its own layers"),
    entry_point="anygemm",  # vLLM keeps one plug-in of each name, so two declarations of it attach once.
    folder=Path(__file__).with_name("entry_point"),
    allow_list="VLLM_PLUGINS",
    capabilities=AMPERE_TO_HOPPER,
)


def _expert_rows(tokens: int, top_k: int, experts: int) -> ExpertRows:
    return ExpertRows("ends", (align(worst_case_rows(tokens * top_k, experts), EXPERT_ALIGNMENT),))


_LAYOUTS = Layouts(
    scales="padded_columns",
    expert_scales=("rows", "padded_columns"),
    expert_kinds=("ends",),
    expert_rows=_expert_rows,
    logits=Logits(fp8_fp4_names=True, compressed=True),
)


def _describe(name: str, nvcc_check: NvccCheck | None, plug_in: PlugIn) -> Engine:
    prefix = name.upper()
    # Setting this one to its default is not harmless. That forces experts onto DeepGEMM's padded path, which is slower
    # in decode than the engine's own, and stops the engine for LoRA, batch invariance and scales per tensor or row.
    gemms = Switch(f"{prefix}_USE_DEEP_GEMM", True, f"{name} runs no GEMM on anygemm outside the plug-in")
    under_32_rows = Switch(f"{prefix}_BLOCKSCALE_FP8_GEMM_FLASHINFER", False, f"{name} gives few rows to FlashInfer")
    return Engine(
        name=name,
        package=name.lower(),
        accepts=lambda gpu: gpu.capability // 10 in (9, 10, 12),
        environment=Environment((gemms,), (under_32_rows,), nvcc_check, plug_in=plug_in),
        layouts=_LAYOUTS,
        batch_invariance=BatchInvariance((f"{prefix}_BATCH_INVARIANT",)),
        warm_up=WarmUp(in_compile_mode=False, expert_kinds=("row_experts",)),
        limits=Limits(sparse_attention_from=90, whole_blocks_for=(FP8,)),  # It pads FP4 weights.
    )


VLLM = _describe("vLLM", nvcc.CHECK, PLUG_IN)
APHRODITE = _describe("Aphrodite", None, PLUG_IN._replace(allow_list="APHRODITE_PLUGINS"))
