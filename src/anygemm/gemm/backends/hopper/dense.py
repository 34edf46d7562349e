"""Turn a dense problem into a launch of the Hopper kernel."""

import functools
from typing import Any

from anygemm.core.integers import ceil_div, reciprocal
from anygemm.core.views import View
from anygemm.gemm.backends.hopper import launch
from anygemm.gemm.backends.hopper.arguments import DenseScheduleArgs, MainloopArgs, OperandArgs
from anygemm.gemm.backends.hopper.heuristics import cost_model_for
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig
from anygemm.gemm.backends.hopper.heuristics.dense import choose_config
from anygemm.gemm.backends.hopper.heuristics.stages import lay_out_smem
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec
from anygemm.gemm.backends.hopper.spec.schedule import BAND_ROWS
from anygemm.gemm.problem import GemmOperand, HeadSplits, Problem
from anygemm.runtime.kernels import Hinted, Long, Pointer, TensorMap
from anygemm.runtime.plan import Plan


def can_store_gaps(gaps: HeadSplits, out: View) -> bool:
    """The kernel makes gaps by moving whole TMA stores, which are up to 64 columns wide."""
    return launch.tma_store_itemsize(out) > 0 and gaps.left % 64 == gaps.right % 64 == gaps.middle % 8 == 0


def plan_gemm(plan: Plan, problem: Problem) -> None:
    (m, n, k), tokens, weights, out, addend, bias, alpha, gaps = problem
    device, deterministic = plan.device, plan.settings.deterministic
    traits = launch.problem_traits(
        tokens,
        weights,
        launch.tma_store_itemsize(out),
        heavy_epilogue=addend is not None and (bias is not None or alpha is not None),
        epilogue_loads=bias is not None or (addend is not None and not launch.adds_by_tma(out, addend)),
        allow_swap_ab=gaps is None,
        deterministic=deterministic,
        channel_scales=weights.format.has_channel_scales,
    )
    config = plan.settings.tiling
    if not isinstance(config, HopperConfig):
        config = choose_config(cost_model_for(device), m, n, k, traits, device, plan.sms, deterministic)
    spec, split_k, multicast = config
    tile, expands = spec.tile, spec.operands.weights.needs_expansion
    rows, columns = (n, m) if tile.swap_ab else (m, n)
    m_tiles, n_tiles = config.cluster_tiles(m, n)
    smem, smem_bytes = lay_out_smem(spec, split_k, traits.tma_store_itemsize, device.shared_memory)
    by_tma = traits.tma_store_itemsize > 0 and not tile.swap_ab
    output, epilogue = _output_args(problem, spec, by_tma)

    # TMA zero-fills rows past the end slowly, so no box is higher than its matrix. The stale rows are never stored.
    a_rows, b_rows = min(tile.block_m, rows), min(tile.block_n, columns) if multicast == 1 else tile.block_n // 2
    # Prefetching loses where several CTAs read the same weights, or where the previous kernel may still be running.
    prefetches = m <= tile.tokens and not plan.starts_early
    if tile.swap_ab:
        a = _with_prefetch(launch.weight_args(weights, spec, a_rows, n_tiles == 1), weights, spec, prefetches)
        b = launch.operand_args("b_map", tokens, b_rows, read_once=m_tiles == 1)
    else:
        a = _with_tail_map(launch.operand_args("a_map", tokens, a_rows, read_once=n_tiles == 1), rows, spec)
        b = _with_prefetch(launch.weight_args(weights, spec, b_rows, m_tiles == 1), weights, spec, prefetches)

    k_blocks = divmod(ceil_div(k, spec.mainloop.block_k), split_k)
    arguments = {
        "a": a,
        "b": b,
        "output": output,
        "schedule": DenseScheduleArgs(rows, columns, *_rasterisation(m_tiles, n_tiles, tile.block_m * multicast)),
        "mainloop": MainloopArgs(k, split_k, *k_blocks, Hinted(1) if expands else multicast),
        "smem": smem,
    }
    cluster = split_k * multicast
    # A split-K cluster can reduce only once, so it gets a single tile. Otherwise the CTAs are persistent.
    clusters = m_tiles * n_tiles if split_k > 1 else min(m_tiles * n_tiles, plan.sms // cluster)
    summary = f"{config}, {smem.stages} stages, {launch.STORES[epilogue]}"
    options = {"grid": clusters * cluster, "cluster": cluster, "shared_memory": smem_bytes, "summary": summary}
    plan.launch(launch.kernel_call(plan, "hopper_dense_gemm", arguments, epilogue, spec, **options))


def _output_args(problem: Problem, spec: KernelSpec, by_tma: bool) -> tuple[tuple[Any, ...], str]:
    _, _, weights, out, addend, bias, alpha, gaps = problem
    if spec.operands.weights.is_weight_only:
        return launch.weight_only_args(out, weights, bias)
    output, epilogue = launch.output_args(out, spec, by_tma, addend, bias, alpha, gaps)
    return launch.with_channel_scales(output, weights) if spec.operands.channel_scales else output, epilogue


def _with_prefetch(args: OperandArgs, weights: GemmOperand, spec: KernelSpec, is_on: bool) -> OperandArgs:
    """The switch is a run-time value, so that it costs no second kernel."""
    if spec.operands.weights.needs_expansion or launch.is_mn_major(weights):
        return args
    data = weights.data.as_bytes()
    stride = Long(data.strides[0] if is_on else 0)
    return args._replace(prefetch_data=Pointer(data, hinted=False), prefetch_stride=stride)


def _with_tail_map(args: OperandArgs, rows: int, spec: KernelSpec) -> OperandArgs:
    if spec.operands.a_mn_major:
        return args
    tail_rows, whole = rows % args.box_rows or args.box_rows, args.tensor_map
    tail = TensorMap("tail_map", whole.view, (tail_rows, whole.box[1]), is_used=tail_rows < args.box_rows)
    return args._replace(tail_map=tail, tail_rows=tail_rows)


@functools.lru_cache(maxsize=1024)
def _rasterisation(m_tiles: int, n_tiles: int, cluster_rows: int) -> tuple[int | Long, ...]:
    """The fields of `DenseScheduleArgs` from `tiles` on, which many row counts have in common."""
    band_height = min(m_tiles, BAND_ROWS // cluster_rows)
    band_tiles, (full_bands, last_height) = band_height * n_tiles, divmod(m_tiles, band_height)
    reciprocals = (Long(reciprocal(divisor)) for divisor in (band_tiles, band_height, last_height or 1))
    return m_tiles * n_tiles, band_height, band_tiles, full_bands, last_height, *reciprocals
