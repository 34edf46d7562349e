"""When a layer runs as matrix-vector products, and those kernels' tiles and arguments."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from anygemm.core.activations import Activation, kernel_form
from anygemm.core.device import Device
from anygemm.core.dtypes import FP8
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import ALIGNMENT
from anygemm.experts.backends.portable.records import RoutingParams
from anygemm.experts.records import ROW_SCHEME, GemvLayer, Routing
from anygemm.formats.operands import Operand
from anygemm.gemm.problem import GATED_BLOCK
from anygemm.runtime.kernels import KernelCall, Matrices
from anygemm.runtime.plan import Plan

# From timings of eight layers on an H200, with uniform routing.
MAX_SLOTS = 128
MAX_SLOTS_WITHOUT_FP8 = 32  # Decoding in software. From two layers, as SM80 on an H100.
MAX_REREAD_BYTES = 48 << 20  # An H200 breaks even at about 58 MB, and an H100 at 33.


class GemvTile(NamedTuple):
    rows: int  # Of the result. It divides ALIGNMENT.
    blocks: int  # Scale blocks in one step along K.


def prefers_gemv(plan: Plan, routing: Routing, w13: Operand, w2: Operand) -> bool:
    if plan.settings.deterministic or plan.settings.tiling or plan.sms < plan.device.sms:
        return False
    if 80 <= plan.device.capability < 89 and routing.topk_ids.numel > MAX_SLOTS_WITHOUT_FP8:
        return False
    return _is_streamable(w13) and _is_streamable(w2) and _is_faster(routing, w2)


def plan_gemv(plan: Plan, layer: GemvLayer, routing: Routing, activation: Activation) -> None:
    (tokens, top_k), (_, hidden, intermediate) = routing.topk_ids.shape, layer.w2.shape
    params = RoutingParams.of(routing, tokens * top_k)
    sizes = {"HIDDEN": hidden, "INTERMEDIATE": intermediate, "TOP_K": top_k, "QUANTISES": layer.quantises}
    form, alpha, beta, clamp = kernel_form(activation)
    verb = "quantise, multiply" if layer.quantises else "multiply"
    gate_up = {
        "x": Matrices.vectorised(layer.x),
        "w13": Matrices.vectorised(layer.w13.data),
        "scales": Matrices.scattered(layer.w13.scales),
        "activated": Matrices.vectorised(layer.activated),
        "routing": params,
        "alpha": alpha,
        "beta": beta,
        "clamp": clamp,
        "floor": ROW_SCHEME.floor,
    }
    down = {
        "activated": Matrices.vectorised(layer.activated),
        "w2": Matrices.vectorised(layer.w2.data),
        "scales": Matrices.scattered(layer.w2.scales),
        "weights": Matrices.scattered(layer.topk_weights),
        "out": Matrices.scattered(layer.out),
        "routing": params,
        "floor": ROW_SCHEME.floor,
    }
    gate_up_tile, down_tile = _tiles(plan.device, tokens, top_k * ceil_div(intermediate, GATED_BLOCK))
    tile, constants = gate_up_tile, {"FORM": form, **sizes, "SCALE_ROWS": layer.w13.block[1]}
    summary = f"{verb} by w13 and {form}, {tile.rows} columns of a slot in each CTA"
    plan.launch(_call(plan, "gate_up_gemv", gate_up, constants, tile, tokens * top_k * intermediate, summary))
    tile, constants = down_tile, {**sizes, "SCALE_ROWS": layer.w2.block[1]}
    summary = f"{verb} by w2 and sum the slots, {tile.rows} columns of a token in each CTA"
    plan.launch(_call(plan, "down_gemv", down, constants, tile, tokens * hidden, summary))


def _call(
    plan: Plan,
    kernel: str,
    arguments: Mapping[str, object],
    constants: Mapping[str, Hashable],
    tile: GemvTile,
    results: int,
    summary: str,
) -> KernelCall:
    name = f"anygemm.experts.backends.portable.device.gemv:{kernel}"
    constants = {**constants, "ROWS": tile.rows, "BLOCKS": tile.blocks, "ARCH": plan.device.capability}
    warps = tile.blocks * GATED_BLOCK // ALIGNMENT // plan.device.warp_size  # A thread for each vector of a row.
    return KernelCall(name, arguments, constants, results // tile.rows, warps, summary=summary)


def _is_streamable(weight: Operand) -> bool:
    """Whether its rows load in whole vectors, and a tile's rows share their scales."""
    (experts, rows, k), (expert_block, row_block, k_block) = weight.shape, weight.block
    has_blocks = (expert_block == 1 or experts == 1) and row_block % ALIGNMENT == 0 and k_block == GATED_BLOCK
    is_fp8 = weight.data.dtype == FP8 and weight.scales.dtype == torch.float32
    return is_fp8 and has_blocks and weight.data.has_aligned_rows and rows % ALIGNMENT == k % ALIGNMENT == 0


def _is_faster(routing: Routing, w2: Operand) -> bool:
    """It saves four launches, but reads an expert again for each slot, and multiplies dead slots by zero."""
    (tokens, top_k), (experts, hidden, intermediate) = routing.topk_ids.shape, w2.shape
    if tokens * top_k > min(MAX_SLOTS, experts // 2) or routing.id_limit > experts:
        return False
    distinct: float = experts * (1 - (1 - top_k / experts) ** tokens)
    return (tokens * top_k - distinct) * 3 * hidden * intermediate <= MAX_REREAD_BYTES


def _tiles(device: Device, tokens: int, down_blocks: int) -> tuple[GemvTile, GemvTile]:
    """One token is bound by latency, so its steps along K are longer. Software FP8 needs more rows to pay for it."""
    has_fp8 = device.capability >= 89
    rows = 4 if has_fp8 else 8
    if tokens > 1:
        return GemvTile(rows, 8), GemvTile(16, 16)
    is_one_step = has_fp8 and 16 < down_blocks <= 48
    return GemvTile(rows, 16), GemvTile(8, next_power_of_two(down_blocks) if is_one_step else 16)
