"""What the serving engine in this process asks of its kernels, which it does not tell DeepGEMM."""

import sys

_PACKAGES = ("vllm", "aphrodite", "sglang")

# SGLang sets its own from `--enable-deterministic-inference`, before it starts its workers.
BATCH_INVARIANT_VARIABLES = (
    "VLLM_BATCH_INVARIANT",
    "APHRODITE_BATCH_INVARIANT",
    "SGLANG_ENABLE_DETERMINISTIC_INFERENCE",
)
# Trainers, and workers that do not inherit the variable, turn SGLang's mode on through this module.
SGLANG_BATCH_INVARIANT_MODULE = "sglang.srt.batch_invariant_ops.batch_invariant_ops"
SGLANG_BATCH_INVARIANT_FLAG = "_batch_invariant_MODE"


def is_inside_engine() -> bool:
    return any(sys.modules.get(package) for package in _PACKAGES)
