"""When a layer runs as matrix-vector products, and those kernels' tiles and arguments."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch

from anygemm.core.activations import Activation, kernel_form
from anygemm.core.dtypes import FP8
from anygemm.core.views import ALIGNMENT
from anygemm.experts.backends.portable.records import RoutingParams
from anygemm.experts.records import ROW_SCHEME, GemvLayer, Routing
from anygemm.formats.operands import Operand
from anygemm.runtime.kernels import KernelCall, Matrices
from anygemm.runtime.plan import Plan

_KERNELS = "anygemm.experts.backends.portable.device.gemv"
MAX_SLOTS = 64


class GemvTile(NamedTuple):
    rows: int  # Of the result. It divides ALIGNMENT.
    blocks: int  # Scale blocks in one step along K.
    warps: int


def prefers_gemv(plan: Plan, routing: Routing, w13: Operand, w2: Operand) -> bool:
    if plan.settings.deterministic or plan.settings.tiling or plan.sms < plan.device.sms:
        return False
    return _is_streamable(w13) and _is_streamable(w2) and _is_faster(plan, routing, w2)


def plan_gemv(plan: Plan, layer: GemvLayer, routing: Routing, activation: Activation) -> None:
    (tokens, top_k), (_, hidden, intermediate) = routing.topk_ids.shape, layer.w2.shape
    params = RoutingParams.of(routing, tokens * top_k)
    sizes = {"HIDDEN": hidden, "INTERMEDIATE": intermediate, "TOP_K": top_k}
    form, alpha, beta, clamp = kernel_form(activation)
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
    tile, constants = _gate_up_tile(hidden, intermediate), {"FORM": form, **sizes, "SCALE_ROWS": layer.w13.block[1]}
    summary = f"quantise, multiply by w13 and {form}, {tile.rows} columns of a slot in each CTA"
    plan.launch(_call(plan, "gate_up_gemv", gate_up, constants, tile, tokens * top_k * intermediate, summary))
    tile, constants = _down_tile(hidden, intermediate, top_k), {**sizes, "SCALE_ROWS": layer.w2.block[1]}
    summary = f"quantise, multiply by w2 and sum the slots, {tile.rows} columns of a token in each CTA"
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
    constants = {**constants, "ROWS": tile.rows, "BLOCKS": tile.blocks, "ARCH": plan.device.capability}
    return KernelCall(f"{_KERNELS}:{kernel}", arguments, constants, results // tile.rows, tile.warps, summary=summary)


def _is_streamable(weight: Operand) -> bool:
    """Whether its rows load in whole vectors, and a tile's rows share their scales."""
    (experts, rows, k), (expert_block, row_block, k_block) = weight.shape, weight.block
    has_blocks = (expert_block == 1 or experts == 1) and row_block % ALIGNMENT == 0 and k_block == ROW_SCHEME.block[1]
    is_fp8 = weight.data.dtype == FP8 and weight.scales.dtype == torch.float32
    return is_fp8 and has_blocks and weight.data.has_aligned_rows and rows % ALIGNMENT == k % ALIGNMENT == 0


def _is_faster(plan: Plan, routing: Routing, w2: Operand) -> bool:
    return routing.expected_slots <= MAX_SLOTS and routing.expected_rows <= 0.5


def _gate_up_tile(hidden: int, intermediate: int) -> GemvTile:
    return GemvTile(4, 16, 4)


def _down_tile(hidden: int, intermediate: int, top_k: int) -> GemvTile:
    return GemvTile(8, 16, 4)
