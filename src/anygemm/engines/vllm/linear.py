"""What the plug-in needs to know about a linear layer, in any release, and whether it takes that layer."""

from typing import Literal, NamedTuple

from anygemm.engines.vllm import deployment
from anygemm.engines.vllm.deployment import BLOCK, FINEST_DEPTH, MARLIN, ROW_BYTES, Deployment, first_reason
from anygemm.formats.sharding import finer_block


class LinearFacts(NamedTuple):
    """Of one rank's layer. The defaults describe one that is taken."""

    parts: tuple[int, ...]  # The rows of each weight that is fused in it.
    k: int
    deployment: Deployment
    split: Literal["n", "k"] | None = None  # The axis along which tensor parallelism cuts it.
    is_block_fp8: bool = True  # Stored in the checkpoint as FP8, in blocks of 128x128.
    is_mamba_input: bool = False  # The mixer may cut its rows by a loader of its own, and its scales evenly.
    is_batched: bool = False  # DeepSeek-V4 reads its weight as stored, which no kernel before Hopper leaves it.
    user_choice: str | None = None  # An option or variable with which the user has steered vLLM's linear layers.
    stock_kernel: str = MARLIN  # What vLLM would run it on. It is read only before Hopper.


def refusal(layer: LinearFacts) -> str | None:
    """Why the layer stays with vLLM, or None."""
    rows, depth = scale_block(layer)
    reasons = (
        (not layer.is_block_fp8, f"the checkpoint's format is not FP8 in blocks of {BLOCK}x{BLOCK}"),
        (layer.user_choice is not None, f"{layer.user_choice} is set"),
        (layer.k % ROW_BYTES, f"K is not a multiple of {ROW_BYTES}"),
        (depth < FINEST_DEPTH, f"a rank's share of K is not a multiple of {FINEST_DEPTH}"),
        (layer.is_mamba_input and layer.split and rows < BLOCK, "ranks split a Mamba projection inside a scale block"),
    )
    before_hopper = deployment.marlin_refusal(layer.deployment, "FP8 linear layers", layer.stock_kernel)
    return (
        deployment.refusal(layer.deployment) or first_reason(reasons) or (None if layer.is_batched else before_hopper)
    )


def scale_block(layer: LinearFacts) -> tuple[int, int]:
    """The rank's scale block: the checkpoint's, or a finer one if a shard or a fused weight starts inside a block."""
    starts = layer.parts if layer.split == "n" else layer.parts[:-1]
    if layer.deployment.architecture.startswith("MiMoV2") and len(layer.parts) == 3:
        starts = ()  # That model's loader gives each rank's QKV scale blocks of its own.
    return finer_block(BLOCK, starts), finer_block(BLOCK, [layer.k] if layer.split == "k" else [])
