"""What the plug-in needs to know about a layer of experts, in any release, and whether it takes that layer."""

from typing import NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.experts.routing import MAX_EXPERTS

BLOCK = 128
# vLLM's routers give these. Any other is cast, so that it needs no kernel of its own.
ID_DTYPE, WEIGHT_DTYPE = torch.int32, torch.float32


class Sizes(NamedTuple):
    """Of one rank's layer, in the order of `moe_workspace_size`'s arguments."""

    max_tokens: int
    top_k: int
    experts: int
    hidden: int
    intermediate: int


class ExpertsFacts(NamedTuple):
    """The defaults describe a layer that is taken."""

    sizes: Sizes
    gpu: Device
    is_block_fp8: bool = True  # Stored in the checkpoint as FP8, in blocks of 128x128.
    dtype: torch.dtype = torch.bfloat16
    activation: str = "silu"
    has_lora: bool = False
    has_bias: bool = False
    weights_the_input: bool = False  # The router's weights scale the tokens, and not the experts' results.
    is_parallel_beyond_tp: bool = False
    is_offloaded: bool = False
    user_choice: str | None = None  # An option or variable with which the user has steered vLLM's experts.
    stock_backend: str = "TRITON"  # The only one that leaves the weights and scales as they are stored.


def refusal(layer: ExpertsFacts) -> str | None:
    """Why the layer stays with vLLM, or None."""
    sizes = layer.sizes
    reasons = (
        (layer.gpu.capability != 90, f"{layer.gpu.name} is not a Hopper GPU"),
        (layer.has_lora, "LoRA is on"),
        (not layer.is_block_fp8, f"the checkpoint's format is not `fp8` in blocks of {BLOCK}x{BLOCK}"),
        (layer.user_choice is not None, f"{layer.user_choice} is set"),
        (layer.is_parallel_beyond_tp, "expert, data, sequence or context parallelism is on"),
        (layer.is_offloaded, "weights are offloaded"),
        (layer.dtype != torch.bfloat16, f"the activations are {layer.dtype}"),
        (layer.activation != "silu", f"the activation is {layer.activation}"),
        (layer.has_bias, "the experts have biases"),
        (layer.weights_the_input, "the router's weights apply to the input"),
        (sizes.hidden % BLOCK or sizes.intermediate % BLOCK, "the weights end inside a scale block"),
        (sizes.experts > MAX_EXPERTS, f"there are more than {MAX_EXPERTS} experts"),
        (layer.stock_backend != "TRITON", f"vLLM has laid out the weights for {layer.stock_backend}"),
    )
    return next((reason for applies, reason in reasons if applies), None)
