"""SGLang 1.0. Its dependency `sgl-deep-gemm` installs a `deep_gemm`, which `anygemm run` puts behind ours."""

from anygemm.core.dtypes import FP8
from anygemm.core.integers import align, ceil_div
from anygemm.engines.record import BatchInvariance, Engine, Environment, Limits, Switch, WarmUp
from anygemm.models.layouts import EXPERT_ALIGNMENT, ExpertRows, Layouts, Logits

MAX_MASKED_CAPACITY = 1024  # Rows for each expert. With more, the masked layout would take too much memory.


def _expert_rows(tokens: int, top_k: int, experts: int) -> ExpertRows:
    slots = tokens * top_k
    if tokens < MAX_MASKED_CAPACITY:
        return ExpertRows("counts", (experts, align(tokens + 1, 256)), ceil_div(slots, experts))
    return ExpertRows("row_experts", (EXPERT_ALIGNMENT * (experts + (slots - experts) // EXPERT_ALIGNMENT),))


SGLANG = Engine(
    name="SGLang",
    package="sglang",
    accepts=lambda gpu: gpu.capability >= 90,
    environment=Environment((Switch("SGLANG_ENABLE_JIT_DEEPGEMM", True, "SGLang runs no GEMM on anygemm"),)),
    layouts=Layouts(
        scales="padded_columns",
        expert_scales=("padded_columns", "padded_columns"),
        expert_kinds=("counts", "row_experts"),
        expert_rows=_expert_rows,
        logits=Logits(fp8_fp4_names=False),
    ),
    batch_invariance=BatchInvariance(
        # `--enable-deterministic-inference` sets the variable before the workers start.
        variables=("SGLANG_ENABLE_DETERMINISTIC_INFERENCE",),
        # Trainers, and workers that do not inherit the variable, turn the mode on through this module.
        flags=(("sglang.srt.batch_invariant_ops.batch_invariant_ops", "_batch_invariant_MODE"),),
    ),
    warm_up=WarmUp(in_compile_mode=True, expert_kinds=("counts", "row_experts")),
    limits=Limits(sparse_attention_from=90, whole_blocks_for=(FP8,)),  # It pads FP4 weights.
)
