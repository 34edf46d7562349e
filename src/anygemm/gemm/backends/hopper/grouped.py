"""Turn a grouped problem into a launch of the Hopper kernel."""

from typing import Any

from anygemm.core.activations import kernel_form
from anygemm.core.integers import ceil_div, next_power_of_two
from anygemm.core.views import View
from anygemm.formats.conversions import gatherable
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.gemm.backends.hopper import launch
from anygemm.gemm.backends.hopper.arguments import GatedOutputArgs, MainloopArgs, OperandArgs
from anygemm.gemm.backends.hopper.heuristics import cost_model_for, traits_under
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.grouped import (
    GroupedShape,
    choose_config,
    gating_pays,
    gating_spec,
    with_cluster,
)
from anygemm.gemm.backends.hopper.heuristics.stages import lay_out_smem
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec, with_grouping
from anygemm.gemm.backends.hopper.spec.operands import weight_kind
from anygemm.gemm.backends.hopper.spec.schedule import Grouping
from anygemm.gemm.layout import Layout
from anygemm.gemm.problem import (
    CHECKPOINT_ORDER,
    GATED_BLOCK,
    K_BLOCK,
    MMA_DEPTH,
    GatedEpilogue,
    GroupedProblem,
    Groups,
)
from anygemm.runtime.kernels import Hinted, Long, Pointer
from anygemm.runtime.plan import Plan

_FULL_BOX_ROWS = 512  # An expert with more rows has few partly filled tiles, so one TMA load a stage beats two.
_LARGEST_EXPERT = 1.3  # The rows of the largest expert are taken to be this multiple of the mean.


def fuses_gating(plan: Plan, a_block: int, b: Operand, groups: Groups) -> bool:
    """For FP8 weights. The fused result is rounded less often, so deterministic mode must not choose by the batch."""
    experts, n, k = b.data.shape
    traits = ProblemTraits(
        scale_k=min(a_block, b.block[2], K_BLOCK),
        weight_scale_rows=min(b.block[1], 128),
        tma_store_itemsize=1,
        allow_swap_ab=not groups.is_guess,
    )
    has_whole_tiles = n % (2 * GATED_BLOCK) == 0 and groups.kind == "ends" and groups.alignment % 16 == 0
    if not (has_whole_tiles and b.data.numel and traits.scale_k >= MMA_DEPTH and gating_spec(traits)):
        return False
    shape = GroupedShape.of(groups, experts, n, k)
    return plan.settings.deterministic or gating_pays(cost_model_for(plan.device), shape, traits, plan.device.sms)


def plan_grouped(plan: Plan, problem: GroupedProblem) -> None:
    (_, n, k), a, b, out, groups, sources, gating, addend, order, awaits_only_a = problem
    device = plan.device
    warps_have_one_expert = groups.kind == "counts" or groups.alignment % 16 == 0  # A TMA store is a warp's 16 rows.
    traits = launch.problem_traits(
        a,
        b,
        launch.tma_store_itemsize(out) * warps_have_one_expert,
        heavy_epilogue=addend is not None,
        # The FP8 and BF16 swap-AB tiles are so narrow that they take 4 times as long if the rows turn out to be many.
        allow_swap_ab=not groups.is_guess or weight_kind(a.format, b.format).needs_expansion,
        deterministic=plan.settings.deterministic,
        channel_scales=b.format.has_channel_scales and order == CHECKPOINT_ORDER,
    )
    shape = GroupedShape.of(groups, b.data.shape[0], n, k, sources is not None)._replace(is_gated=gating is not None)
    config = plan.settings.tiling
    if gating and gating.scales and (fused := gating_spec(traits)):
        config = with_cluster(fused, shape, plan.sms)
    elif not isinstance(config, HopperConfig):
        model = cost_model_for(device)
        config = choose_config(model, shape, traits_under(model, device, traits), device.sms, plan.sms)
    form = kernel_form(gating.activation)[0] if gating else None
    spec = with_grouping(config.spec, Grouping(m_layout=groups.kind, gathers=sources is not None, gating=form))
    tile, multicast = spec.tile, config.multicast
    smem, smem_bytes = lay_out_smem(spec, 1, traits.tma_store_itemsize, device.shared_memory)
    layout = Layout.of_product(problem, spec.features)

    by_tma = traits.tma_store_itemsize > 0 and not tile.swap_ab
    output, epilogue = _output_args(problem, spec, by_tma)
    tokens, weights = _token_args(plan, problem, spec), _weight_args(problem, spec, multicast)
    k_blocks = ceil_div(k, spec.mainloop.block_k)
    cluster = multicast if spec.schedule.can_multicast else Hinted(1)
    loads_early = awaits_only_a and plan.starts_early and multicast == 1
    early_stages = smem.stages * loads_early if spec.schedule.can_load_early else None
    zeroes_padding = int(groups.zeroes_padding) if tile.swap_ab else None
    arguments = {
        "a": weights if tile.swap_ab else tokens,
        "b": tokens if tile.swap_ab else weights,
        "output": output,
        "layout": layout,
        "mainloop": MainloopArgs(k, Hinted(1), k_blocks, 0, cluster, early_stages, zeroes_padding),
        "smem": smem,
    }
    stores = f"fused {form}" if gating else launch.STORES[epilogue]
    # Under a lowered SM budget, a second CTA would take an SM of its own.
    resident_ctas = plan.sms * (spec.warps.ctas if plan.sms == device.sms else 1)
    options = {
        "grid": min(problem.most_tiles_down(tile.tokens) * layout.across, resident_ctas),
        "cluster": multicast,
        "shared_memory": smem_bytes,
        "summary": f"{config}, {smem.stages} stages, {'gathered rows, ' * spec.grouping.gathers}{stores}",
    }
    plan.launch(launch.kernel_call(plan, "hopper_grouped_gemm", arguments, epilogue, spec, **options))


def _token_args(plan: Plan, problem: GroupedProblem, spec: KernelSpec) -> OperandArgs:
    """A TMA box is about as high as the largest expert, so that few dead rows are loaded."""
    a, groups, sources, tile = problem.a, problem.groups, problem.sources, spec.tile
    alignment = tile.tokens if groups.kind == "counts" else groups.alignment
    most_rows = _LARGEST_EXPERT * groups.expected_rows
    if tile.swap_ab:
        heights = range(8, tile.tokens, 8) if spec.mainloop.expands_in_registers else ()
        box_rows = next((rows for rows in heights if tile.tokens % rows == 0 and rows >= most_rows), tile.tokens)
        args = launch.operand_args("b_map", a, min(box_rows, a.shape[-2]), False, alignment)
    else:
        highest = min(128 if most_rows > _FULL_BOX_ROWS else 64, tile.block_m)
        box_rows = min(max(next_power_of_two(int(most_rows)), 16), highest)
        args = launch.operand_args("a_map", a, box_rows, False, alignment)
    if sources is None:
        return _without_tma(args, a.data) if spec.mainloop.folds_scales else args
    assert spec.operands.weights.is_scaled, "the warps that gather run only with scales"
    return _without_tma(args, gatherable(plan, a.data))._replace(gather_rows=Pointer(sources, False))


def _without_tma(args: OperandArgs, tokens: View) -> OperandArgs:
    """For tokens that the producer warps copy by themselves."""
    data = tokens.as_bytes()
    stride = data.strides[-2] if data.shape[-2] > 1 else 0
    expert_stride = Long(data.strides[0]) if data.ndim == 3 else None
    return args._replace(tensor_map=None, data=Pointer(data), data_stride=stride, data_expert_stride=expert_stride)


def _weight_args(problem: GroupedProblem, spec: KernelSpec, multicast: int) -> OperandArgs:
    box_rows = spec.tile.block_n // 2 if multicast > 1 else min(spec.features, problem.shape[1])
    read_once = _LARGEST_EXPERT * problem.groups.expected_rows <= spec.tile.tokens
    return launch.with_row_order(launch.weight_args(problem.b, spec, box_rows, read_once), problem.order)


def _output_args(problem: GroupedProblem, spec: KernelSpec, by_tma: bool) -> tuple[tuple[Any, ...], str]:
    out, gating = problem.out, problem.gating
    if spec.operands.weights.is_weight_only:
        return launch.weight_only_args(out, problem.b, activation=gating.activation if gating else None)
    if gating:  # `fuses_gating` declines channel scales.
        return _gated_args(out, gating, spec), "store_gated"
    output, epilogue = launch.output_args(out, spec, by_tma, problem.addend)
    return launch.with_channel_scales(output, problem.b) if spec.operands.channel_scales else output, epilogue


def _gated_args(out: View, gating: GatedEpilogue, spec: KernelSpec) -> GatedOutputArgs:
    assert gating.scales is not None
    row_stride, column_stride = map(Long, gating.scales.strides)
    scales, floor = Pointer(gating.scales, hinted=False), Scheme((1, GATED_BLOCK)).floor
    _, alpha, beta, clamp = kernel_form(gating.activation)
    return GatedOutputArgs(launch.output_map(out, spec), scales, row_stride, column_stride, floor, alpha, beta, clamp)
