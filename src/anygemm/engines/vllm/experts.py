"""What the plug-in needs to know about a layer of experts, in any release, and whether it takes that layer."""

from typing import NamedTuple

import torch

from anygemm.core.activations import Activation, SwiGLU, projections
from anygemm.engines.vllm import deployment, formats
from anygemm.engines.vllm.deployment import BLOCK, FINEST_DEPTH, MARLIN, ROW_BYTES, Deployment, first_reason
from anygemm.engines.vllm.formats import FORMATS, FormatName
from anygemm.engines.vllm.weights import ROWS
from anygemm.experts.routing import MAX_EXPERTS
from anygemm.experts.workspace import quantised_workspace_size
from anygemm.formats.sharding import finer_block

# vLLM's routers give these. Any other is cast, so that it needs no kernel of its own.
ID_DTYPE, WEIGHT_DTYPE = torch.int32, torch.float32

# The all-to-all back ends that deliver tokens with their experts' ids, and those that batch them by expert. On Hopper
# the tokens travel as FP8 with FP32 scales. The second kind always ends in an FP8 product, so only Hopper takes it.
STANDARD_ALL_TO_ALL = ("allgather_reducescatter", "deepep_high_throughput", "deepep_v2")
BATCHED_ALL_TO_ALL = ("deepep_low_latency", "nixl_ep", "mooncake_ep")

# Their code works inside vLLM's experts, or fuses them with more.
_OWN_KERNELS = ("DeepseekV41", "DSparkV41", "Ergo", "Glm5Next", "MuseSpark")


class Sizes(NamedTuple):
    """Of one rank's layer, in the order of `quantised_workspace_size`'s arguments."""

    max_tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int


class ExpertsFacts(NamedTuple):
    """The defaults describe a layer that is taken."""

    sizes: Sizes
    deployment: Deployment
    format: FormatName | None = "fp8_block"  # None for any other.
    activation: Activation | str = SwiGLU()  # The name of one that we lack.
    tensor_ranks: int = 1  # That split each expert.
    all_to_all: str | None = None  # The back end, if tokens travel between ranks.
    is_elastic: bool = False
    has_lora: bool = False
    has_bias: bool = False
    is_interleaved: bool = False  # The rows of gate and up alternate.
    weights_the_input: bool = False  # The router's weights scale the tokens, and not the experts' results.
    has_own_class: bool = False  # The model extends vLLM's layer or method, and may store or compute anything.
    user_choice: str | None = None  # An option or variable with which the user has steered vLLM's experts.
    stock_kernel: str = MARLIN  # What vLLM would run it on. It is read only before Hopper.

    @property
    def receives_fp8(self) -> bool:
        return self.all_to_all is not None and not formats.keeps_floats(self.format, self.deployment)

    @property
    def is_fusable(self) -> bool:
        """Whether the first GEMM can apply the activation."""
        has_gate = isinstance(self.activation, str) or projections(self.activation) == 2
        return has_gate and not (self.has_bias or self.is_interleaved)

    def workspace_size(self, tokens: int) -> int:
        return quantised_workspace_size(tokens, *self.sizes[1:], is_fusable=self.is_fusable)


def refusal(layer: ExpertsFacts) -> str | None:
    """Why the layer stays with vLLM, or None."""
    sizes, least = layer.sizes, FORMATS[layer.format].grain if layer.format else ROW_BYTES
    hidden_grain = BLOCK if layer.receives_fp8 else least
    grain = FINEST_DEPTH if layer.format == "fp8_block" and layer.tensor_ranks > 1 else least
    batched = BATCHED_ALL_TO_ALL if layer.receives_fp8 and layer.is_fusable else ()
    is_known = layer.all_to_all in (None, *STANDARD_ALL_TO_ALL, *batched)
    reasons = (
        (layer.has_lora, "LoRA is on"),
        (layer.format is None, formats.UNKNOWN),
        (layer.user_choice is not None, f"{layer.user_choice} is set"),
        (layer.has_own_class or layer.deployment.architecture.startswith(_OWN_KERNELS), "the model has its own"),
        (not is_known, f"the all-to-all back end is {layer.all_to_all}"),
        (layer.is_elastic, "elastic expert parallelism is on"),
        (isinstance(layer.activation, str), f"the activation is {layer.activation}"),
        (layer.weights_the_input, "the router's weights apply to the input"),
        (sizes.hidden % hidden_grain, f"the hidden size is not a multiple of {hidden_grain}"),
        (sizes.intermediate % grain, f"a rank's intermediate size is not a multiple of {grain}"),
        (sizes.experts > MAX_EXPERTS, f"there are more than {MAX_EXPERTS} experts"),
    )
    if reason := deployment.refusal(layer.deployment) or first_reason(reasons):
        return reason
    assert layer.format
    return formats.refusal(layer.format, "experts", layer.deployment, layer.stock_kernel)


def scale_blocks(layer: ExpertsFacts) -> tuple[tuple[int, int], tuple[int, int]]:
    """Those of the rank's w13 and w2 in FP8. They are finer than the checkpoint's where a shard starts inside a block.

    Whole blocks for each rank would need no finer ones, but the fullest rank would leave less room for the KV cache.
    """
    fine = finer_block(BLOCK, [layer.sizes.intermediate])
    if layer.format == "fp8_tensor" and not layer.deployment.is_weight_only:
        return (fine, BLOCK), (BLOCK, BLOCK)  # The matrix-vector kernels take only blocks.
    if layer.format != "fp8_block":
        return ROWS, ROWS  # Or the format states its own.
    return (fine, BLOCK), (BLOCK, fine if layer.tensor_ranks > 1 else BLOCK)
