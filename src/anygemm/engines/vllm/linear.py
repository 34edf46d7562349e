"""What the plug-in needs to know about a linear layer, in any release, and whether it takes that layer."""

from typing import Literal, NamedTuple

from anygemm.engines.vllm import deployment, formats
from anygemm.engines.vllm.deployment import BLOCK, CUTLASS, FINEST_DEPTH, MARLIN, ROW_BYTES, Deployment, first_reason
from anygemm.engines.vllm.formats import FORMATS, FormatName
from anygemm.engines.vllm.weights import ROWS
from anygemm.formats.sharding import finer_block


class LinearFacts(NamedTuple):
    """Of one rank's layer. The defaults describe one that is taken."""

    parts: tuple[int, ...]  # The rows of each weight that is fused in it.
    k: int
    deployment: Deployment
    split: Literal["n", "k"] | None = None  # The axis along which tensor parallelism cuts it.
    format: FormatName | None = "fp8_block"  # None for any other.
    is_mamba_input: bool = False  # The mixer may cut its rows by a loader of its own, and its scales evenly.
    is_batched: bool = False  # DeepSeek-V4 reads its weight as stored, which no kernel before Hopper leaves it.
    is_absorbed: bool = False  # MLA reads its weight by running it on an identity matrix, which a static scale rounds.
    user_choice: str | None = None  # An option or variable with which the user has steered vLLM's linear layers.
    stock_kernel: str = MARLIN  # What vLLM would run it on. For block FP8 it is read only before Hopper.

    @property
    def replaces_cutlass(self) -> bool:
        return self.format in ("fp8_rows", "fp8_tensor") and not self.deployment.is_weight_only

    @property
    def receives_fp8(self) -> bool:
        """Whether the engine quantises the tokens."""
        return self.replaces_cutlass and not self.is_absorbed


def refusal(layer: LinearFacts) -> str | None:
    """Why the layer stays with vLLM, or None."""
    (rows, depth), is_block = scale_block(layer), layer.format == "fp8_block"
    grain, stock = FORMATS[layer.format].grain if layer.format else ROW_BYTES, layer.stock_kernel
    cuts_mamba = is_block and layer.is_mamba_input and layer.split and rows < BLOCK
    reasons = (
        (layer.format is None, formats.UNKNOWN),
        (layer.user_choice is not None, f"{layer.user_choice} is set"),
        (layer.k % grain, f"K is not a multiple of {grain}"),
        (depth < FINEST_DEPTH, f"a rank's share of K is not a multiple of {FINEST_DEPTH}"),
        (cuts_mamba, "ranks split a Mamba projection inside a scale block"),
        (layer.is_batched and not is_block, "the model has its own"),
        (layer.replaces_cutlass and stock != CUTLASS, f"the plug-in replaces only {CUTLASS}, and not {stock}"),
    )
    if (reason := deployment.refusal(layer.deployment) or first_reason(reasons)) or layer.is_batched:
        return reason
    assert layer.format
    return formats.refusal(layer.format, "linear", layer.deployment, stock)


def scale_block(layer: LinearFacts) -> tuple[int, int]:
    """The rank's scale block: the checkpoint's, or a finer one if a shard or a fused weight starts inside a block."""
    if layer.format != "fp8_block":
        return ROWS  # Or the format states its own.
    starts = layer.parts if layer.split == "n" else layer.parts[:-1]
    if layer.deployment.architecture.startswith("MiMoV2") and len(layer.parts) == 3:
        starts = ()  # That model's loader gives each rank's QKV scale blocks of its own.
    return finer_block(BLOCK, starts), finer_block(BLOCK, [layer.k] if layer.split == "k" else [])
