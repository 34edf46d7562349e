"""transformers 5.27. It loads DeepGEMM as a kernel from the Hub, and never imports `deep_gemm`."""

import re
from pathlib import Path

from anygemm.core.errors import AnygemmError
from anygemm.engines.record import Engine, Environment, HubKernel, Switch
from anygemm.engines.transformers import nvcc
from anygemm.models.layouts import ExpertRows, Layouts, worst_case_rows

HUB_KERNEL = Path(__file__).parent / "hub_kernel"
_OLDEST = (5, 27)  # That has the internals which `register` uses.


def _expert_rows(tokens: int, top_k: int, experts: int) -> ExpertRows:
    return ExpertRows("row_experts", (worst_case_rows(tokens * top_k, experts),))


def _check_release() -> None:
    needed = ".".join(map(str, _OLDEST))
    message = f"register needs transformers {needed} or later, but {{}}. Run: pip install 'transformers>={needed}'"
    try:
        import transformers
    except ImportError as error:
        raise AnygemmError(message.format(f"it cannot be imported ({error})")) from error
    if tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2])) < _OLDEST:
        raise AnygemmError(message.format(f"this is {transformers.__version__}"))


def register() -> None:
    """From now on, `from_pretrained` runs FP8 and FP4 checkpoints on `anygemm.nn`'s layers, on any device.

    `save_pretrained` then writes a model with frozen layers quantised, if all are in one format.
    DeepSeek-V3.2 and GLM-5 also take `attn_implementation="anygemm"`.
    """
    _check_release()
    from anygemm.engines.transformers import attention, quantizer, side_file

    quantizer.register()
    side_file.register()
    attention.register()


TRANSFORMERS = Engine(
    name="transformers",
    package="transformers",
    accepts=lambda gpu: gpu.capability // 10 in (9, 10),
    environment=Environment(
        default_switches=(
            Switch("USE_HUB_KERNELS", True, "transformers does not load anygemm"),
            Switch("TRANSFORMERS_DISABLE_DEEPGEMM_LINEAR", False, "transformers runs no linear layer on anygemm"),
        ),
        nvcc=nvcc.CHECK,
        hub_kernel=HubKernel("kernels-community/deep-gemm", HUB_KERNEL),
    ),
    layouts=Layouts(
        scales="rows", expert_scales=("rows", "rows"), expert_kinds=("row_experts",), expert_rows=_expert_rows
    ),
)
