"""Turn a problem and its tile into launches."""

from collections.abc import Mapping

import torch

from anygemm.core.activations import kernel_form
from anygemm.core.integers import align, ceil_div, log2
from anygemm.core.views import MAX_LENGTH, View
from anygemm.formats.nvfp4 import global_scales
from anygemm.formats.operands import Operand
from anygemm.gemm.backends.ampere import heuristics
from anygemm.gemm.backends.ampere.arguments import GatingArgs, GroupArgs, TokenArgs, WeightArgs
from anygemm.gemm.backends.ampere.spec import AmpereConfig, KernelSpec, Operands
from anygemm.gemm.backends.portable.dense import plan_sum_splits
from anygemm.gemm.problem import MMA_DEPTH, GroupedProblem, Problem
from anygemm.runtime.kernels import KernelCall, Long, Matrices, Pointer
from anygemm.runtime.plan import Plan

_SM_REGISTERS = 1 << 16


def can_read(weight: Operand) -> bool:
    """Whether its scale blocks suit the tensor cores, and its rows and the tokens' have 32-bit offsets."""
    has_short_rows = weight.shape[-1] <= MAX_LENGTH // 2 and weight.data.strides[-2] <= MAX_LENGTH
    return has_short_rows and (weight.block[-1] >= MMA_DEPTH or weight.format.is_nvfp4)


def plan_dense(plan: Plan, problem: Problem) -> None:
    (m, n, k), tokens, weight, out, addend, bias, _, _ = problem
    assert isinstance(weight, Operand)
    operands = Operands.of(tokens.data, weight)
    config = plan.settings.tiling
    if not isinstance(config, AmpereConfig):
        config = heuristics.choose_dense(m, n, k, operands, plan.device, plan.settings.deterministic)
    split_depth = align(ceil_div(k, config.splits), config.depth)
    splits = ceil_div(k, split_depth)
    parts = plan.allocate((splits, m, n), torch.float32) if splits > 1 else None
    arguments = {
        "tokens": _tokens(tokens.data, None),
        "weights": _weights(weight, n),
        "out": Matrices.scattered(parts or out),
        "addend": None if parts else addend and Matrices.scattered(addend),
        "bias": None if parts else bias and Matrices.scattered(bias),
        "m": m,
        "k": k,
        "split_depth": min(split_depth, k),
        "splits": splits,
    }
    spec = operands.spec(config, None, _has_vectors(parts or out))
    tiles = ceil_div(m, config.tokens) * ceil_div(n, config.rows) * splits
    _launch(plan, "ampere_dense_gemm", arguments, config._replace(splits=splits), spec, tiles)
    if parts:
        plan_sum_splits(plan, parts, problem)


def plan_grouped(plan: Plan, problem: GroupedProblem) -> None:
    _, tokens, weight, out, groups, sources, gating, *_ = problem
    assert isinstance(weight, Operand)
    assert groups.layout is not None
    (experts, n, k), (rows, columns) = weight.shape, out.shape
    operands = Operands.of(tokens.data, weight, columns if gating else 0)
    config = plan.settings.tiling
    if not isinstance(config, AmpereConfig):
        config = heuristics.choose_grouped(
            groups.expected_rows, experts, n, k, operands, plan.device, plan.settings.deterministic
        )
    form, *parameters = kernel_form(gating.activation) if gating else (None,)
    spec = operands.spec(config, form, _has_vectors(out))
    across = ceil_div(columns, spec.columns)
    arguments = {
        "tokens": _tokens(tokens.data, sources),
        "weights": _weights(weight, columns),
        "out": Matrices.scattered(out),
        "gating": GatingArgs(*parameters) if gating else None,
        "groups": GroupArgs(Pointer(groups.layout, hinted=False), experts, groups.alignment),
        "k": k,
    }
    # A CTA for each tile lets the GPU's own scheduler even out the work. Spare ones find no tile, and few ones loop.
    most = min(problem.most_tiles_down(config.tokens), ceil_div(rows, min(config.tokens, groups.alignment)))
    expected = experts * heuristics.expected_tiles(groups.expected_rows, config.tokens) * across
    tiles = min(most * across, max(round(1.1 * expected), config.ctas * plan.device.sms))
    _launch(plan, "ampere_grouped_gemm", arguments, config, spec, tiles)


def _launch(
    plan: Plan, kernel: str, arguments: Mapping[str, object], config: AmpereConfig, spec: KernelSpec, tiles: int
) -> None:
    call = KernelCall(
        f"anygemm.gemm.backends.ampere.device.kernels:{kernel}",
        arguments,
        {"SPEC": spec, "ARCH": plan.device.capability},
        grid=plan.grid(tiles),
        warps=config.warps,
        registers=min(_SM_REGISTERS // (spec.threads * config.ctas) & -8, 255),
        shared_memory=spec.shared_memory,
        summary=str(config) + (f", {spec.gating}" if spec.gating else ""),
    )
    plan.launch(call)


def _tokens(tokens: View, sources: View | None) -> TokenArgs:
    data = tokens.as_bytes()
    stride = data.strides[0] if data.shape[0] > 1 else 0
    return TokenArgs(Pointer(data, hinted=False), stride, sources and Pointer(sources, hinted=False))


def _weights(weight: Operand, columns: int) -> WeightArgs:
    data, scales, missing = weight.data.as_bytes(), weight.scales, 3 - weight.data.ndim
    expert_stride, stride, _ = (0,) * missing + data.strides
    has_channel_scales = weight.format.is_nvfp4 or weight.format.has_channel_scales
    expert_block, row_block, k_block = (1,) * missing + weight.block
    scale_expert_stride, scale_row_stride, scale_k_stride = map(Long, (0,) * missing + scales.strides)
    return WeightArgs(
        Pointer(data, hinted=False),
        stride if data.shape[-2] > 1 else 0,
        Long(expert_stride),
        Pointer(scales._replace(dtype=torch.int32), hinted=False),
        scale_row_stride,
        scale_k_stride,
        scale_expert_stride,
        log2(row_block),
        log2(k_block * weight.format.scales_per_item),
        log2(expert_block),
        columns,
        Pointer(global_scales(scales), hinted=False) if has_channel_scales else None,  # Or a row's only scale.
    )


def _has_vectors(out: View) -> bool:
    """Whether every four columns are one aligned store."""
    return out.has_aligned_rows and out.shape[-1] % 4 == 0
