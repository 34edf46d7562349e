"""What the plug-in needs to know about a layer of experts, in any release, and whether it takes that layer."""

from typing import Literal, NamedTuple

import torch

from anygemm.core.activations import Activation, SwiGLU
from anygemm.engines.vllm import deployment
from anygemm.engines.vllm.deployment import BLOCK, FINEST_DEPTH, MARLIN, ROW_BYTES, Deployment, first_reason
from anygemm.experts.routing import MAX_EXPERTS
from anygemm.formats.sharding import finer_block

# vLLM's routers give these. Any other is cast, so that it needs no kernel of its own.
ID_DTYPE, WEIGHT_DTYPE = torch.int32, torch.float32

# The all-to-all back ends that deliver tokens with their experts' ids, and those that batch them by expert. On Hopper
# the tokens travel as FP8 with FP32 scales. The second kind always ends in an FP8 product, so only Hopper takes it.
STANDARD_ALL_TO_ALL = ("allgather_reducescatter", "deepep_high_throughput", "deepep_v2")
BATCHED_ALL_TO_ALL = ("deepep_low_latency", "nixl_ep", "mooncake_ep")

# Their code works inside vLLM's experts, or fuses them with more.
_OWN_KERNELS = ("DeepseekV41", "DSparkV41", "Ergo", "Glm5Next", "MuseSpark")

WeightFormat = Literal["fp8", "mxfp4"]  # FP8 is in blocks of 128x128.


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
    format: WeightFormat | None = "fp8"  # None for any other.
    activation: Activation | str = SwiGLU()  # The name of one that we lack.
    tensor_ranks: int = 1  # That split each expert.
    all_to_all: str | None = None  # The back end, if tokens travel between ranks.
    is_elastic: bool = False
    has_lora: bool = False
    has_bias: bool = False
    weights_the_input: bool = False  # The router's weights scale the tokens, and not the experts' results.
    has_own_class: bool = False  # The model extends vLLM's layer or method, and may store or compute anything.
    user_choice: str | None = None  # An option or variable with which the user has steered vLLM's experts.
    stock_kernel: str = MARLIN  # What vLLM would run it on. It is read only before Hopper.

    @property
    def receives_fp8(self) -> bool:
        return self.all_to_all is not None and not self.deployment.is_weight_only


def refusal(layer: ExpertsFacts) -> str | None:
    """Why the layer stays with vLLM, or None."""
    sizes, is_fp4 = layer.sizes, layer.format == "mxfp4"
    hidden_grain = BLOCK if layer.receives_fp8 else FINEST_DEPTH if is_fp4 else ROW_BYTES
    grain = FINEST_DEPTH if is_fp4 or layer.tensor_ranks > 1 else ROW_BYTES
    is_known = layer.all_to_all in (None, *STANDARD_ALL_TO_ALL, *(BATCHED_ALL_TO_ALL if layer.receives_fp8 else ()))
    reasons = (
        (layer.has_lora, "LoRA is on"),
        (layer.format is None, f"the checkpoint's format is neither FP8 in blocks of {BLOCK}x{BLOCK} nor MXFP4"),
        (layer.user_choice is not None, f"{layer.user_choice} is set"),
        (layer.has_own_class or layer.deployment.architecture.startswith(_OWN_KERNELS), "the model has its own"),
        (not is_known, f"the all-to-all back end is {layer.all_to_all}"),
        (layer.is_elastic, "elastic expert parallelism is on"),
        (isinstance(layer.activation, str), f"the activation is {layer.activation}"),
        (layer.has_bias, "the experts have biases"),
        (layer.weights_the_input, "the router's weights apply to the input"),
        (sizes.hidden % hidden_grain, f"the hidden size is not a multiple of {hidden_grain}"),
        (sizes.intermediate % grain, f"a rank's intermediate size is not a multiple of {grain}"),
        (sizes.experts > MAX_EXPERTS, f"there are more than {MAX_EXPERTS} experts"),
    )
    kind = "MXFP4 experts" if is_fp4 else "FP8 experts"
    before_hopper = deployment.marlin_refusal(layer.deployment, kind, layer.stock_kernel)
    return deployment.refusal(layer.deployment) or first_reason(reasons) or before_hopper


def scale_blocks(layer: ExpertsFacts) -> tuple[tuple[int, int], tuple[int, int]]:
    """Those of the rank's w13 and w2 in FP8. They are finer than the checkpoint's where a shard starts inside a block.

    Whole blocks for each rank would need no finer ones, but the fullest rank would leave less room for the KV cache.
    """
    fine = finer_block(BLOCK, [layer.sizes.intermediate])
    return (fine, BLOCK), (BLOCK, fine if layer.tensor_ranks > 1 else BLOCK)
