"""Choose the configuration of a grouped GEMM, from the rows that an expert is expected to have.

The true counts are on the device, so an estimate averages over likely ones. An average cannot tell whether the rows of
a few experts overflow into one more tile, which can cost 20%.
"""

import functools
import math
from typing import NamedTuple

from anygemm.core.integers import align, ceil_div
from anygemm.gemm.backends.hopper.heuristics.candidates import FOLDING_SPEC, kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.cost_model import (
    CostModel,
    k_block_share,
    last_store_time,
    soft_maximum,
    tile_overhead,
    traffic,
)
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec
from anygemm.gemm.problem import GATED_BLOCK, Groups

# What is assumed of the routing.
_ROW_SPREAD = (0.76, 0.88, 1.0, 1.12, 1.24)  # An expert's rows over their mean, all equally likely.
_PADDING_SHARES = (0.25, 0.75)  # The share of an expert's last M block that is padding, both equally likely.
_NORMAL_QUANTILES = (-1.28, -0.52, 0.0, 0.52, 1.28)  # The middle of each fifth of a standard normal distribution.

_MULTICAST_MIN_K = 2048  # From here on, the loads that multicast saves pay for it.
_MULTICAST_MIN_WAVES = 6  # From here on, it pays for unevenly filled tiles whatever K is.
_COMPUTE_BOUND_ROWS = 100  # An expert with fewer rows is bound by memory.
_SORT_MIN_N = 1536  # From here on, an eighth of a token's product takes longer than to copy the token.
_ACTIVATION_BYTES = 2.5  # Moved by a separate activation kernel, for each gate or up.

_RowCounts = tuple[tuple[int, float], ...]  # Rows that an expert may have, each with its probability.


class GroupedShape(NamedTuple):
    experts: int
    rows: float  # The mean over the experts.
    alignment: int
    n: int
    k: int
    gathers: bool = False
    is_padded: bool = False  # `rows` includes the padding of live M blocks, so the number of tiles is known.
    is_gated: bool = False  # A tile needs a subtile of gates and one of their ups.

    @classmethod
    def of(cls, groups: Groups, experts: int, n: int, k: int, gathers: bool = False) -> "GroupedShape":
        """With no hint, the rows follow from the buffer's size.

        Engines size it for the live blocks with "row_experts", but for the most padding possible with "ends".
        """
        rows, alignment = groups.expected_rows, groups.alignment
        if groups.is_capacity and groups.kind == "ends":
            rows = max(rows - (alignment - 1), rows / alignment)
        return cls(experts, rows, alignment, n, k, gathers, groups.is_capacity and groups.kind == "row_experts")


@functools.lru_cache(maxsize=256)
def choose_config(
    model: CostModel, shape: GroupedShape, traits: ProblemTraits, device_sms: int, sms: int
) -> HopperConfig:
    """The fastest of `configs`. The kernel is chosen for the whole GPU, and only its cluster for the budget `sms`."""
    best = min(configs(shape, traits, device_sms), key=lambda config: estimate_time(model, config, shape, device_sms))
    return with_cluster(best.spec, shape, sms)


def configs(shape: GroupedShape, traits: ProblemTraits, sms: int) -> list[HopperConfig]:
    """Every candidate for this problem: one for each kernel."""
    specs = grouped_specs(traits, shape.gathers)
    return [with_cluster(spec, shape, sms) for spec in specs if spec.tile.subtiles == 2 or not shape.is_gated]


@functools.cache
def grouped_specs(traits: ProblemTraits, gathers: bool = False) -> tuple[KernelSpec, ...]:
    """The warp that copies B's scales may have to gather too, which leaves it the registers for 64 scales.

    A tile of 256 tokens has too many to gather.
    """
    if traits.weights.is_weight_only:
        return tuple(spec for spec in kernel_specs(traits) if spec.tile.tokens <= 128 or not gathers)
    return (FOLDING_SPEC,) * traits.can_fold_scales + tuple(
        spec
        for spec in kernel_specs(traits)
        if (spec.smem.b_scales <= 64 or not traits.weights.is_scaled) and not (gathers and spec.tile.stacked)
    )


def with_cluster(spec: KernelSpec, shape: GroupedShape, sms: int) -> HopperConfig:
    """Multicast where it pays. It keeps two CTAs in step, which costs a little at each tile."""
    if not spec.schedule.can_multicast:
        return HopperConfig(spec)
    block_m, n_tiles = spec.tile.block_m, ceil_div(shape.n, spec.tile.block_n)
    has_pairs = sms % 2 == n_tiles % 2 == 0 and shape.rows * _ROW_SPREAD[-1] > block_m
    # Uneven tiles gain, probably as a CTA with short ones would otherwise run ahead and share no weights in L2.
    drifts = shape.alignment < block_m and shape.experts * n_tiles >= _MULTICAST_MIN_WAVES * sms
    return HopperConfig(spec, multicast=2 if has_pairs and (shape.k >= _MULTICAST_MIN_K or drifts) else 1)


def estimate_time(model: CostModel, config: HopperConfig, shape: GroupedShape, sms: int) -> float:
    """In microseconds. A last wave of few tiles computes as long as a full one, so the number of tiles is sampled."""
    (experts, mean, alignment, n, k, _, is_padded, _), spec, costs = shape, config.spec, model.grouped
    active, counts = _row_counts(experts, mean, alignment, is_padded)
    expert_tiles, variance, share = _m_tiles(model, config, counts, alignment)
    m_tiles, n_tiles = active * expert_tiles, ceil_div(n, spec.features)
    rows = active * sum(count * chance for count, chance in counts)

    # For one tile.
    k_block_time = model.k_block_times[spec.name] * (costs.multicast_factor if config.multicast > 1 else 1)
    compute_time = ceil_div(k, spec.mainloop.block_k) * k_block_time * share + tile_overhead(model, spec)
    memory_time = traffic(spec, rows, n, k, matrices=active) / (m_tiles * n_tiles * model.memory.bytes_per_us)
    if spec.tile.swap_ab:
        overflow = 0 if spec.mainloop.expands_in_registers else costs.overflow_factor * (expert_tiles - 1)
        memory_time *= costs.swap_ab_factor + overflow

    deviation = 0 if is_padded else math.sqrt(active * (variance + expert_tiles**2 * max(1 - active / experts, 0)))
    samples = [max(round(m_tiles + z * deviation), 1) for z in (_NORMAL_QUANTILES if deviation else (0,))]
    full_wave, total = soft_maximum(compute_time, sms * memory_time, costs.sharpness), 0.0
    for sample in samples:
        waves, rest = divmod(sample * n_tiles, sms)
        total += waves * full_wave + (soft_maximum(compute_time, rest * memory_time, costs.sharpness) if rest else 0)
    return total / len(samples) + costs.tail_share * compute_time + last_store_time(model, spec)


def gathering_pays(rows: float, n: int) -> bool:
    """Against sorting the tokens first. Gathering slows a compute-bound GEMM by an eighth, whichever warps do it."""
    return rows < _COMPUTE_BOUND_ROWS or n < _SORT_MIN_N


@functools.cache
def gating_spec(traits: ProblemTraits) -> KernelSpec | None:
    """The kernel whose two subtiles hold a block of gates and its ups, if these scales leave it the registers."""
    specs = kernel_specs(traits)
    return next((spec for spec in specs if (spec.tile.subtiles, spec.tile.block_n) == (2, 2 * GATED_BLOCK)), None)


def gating_pays(model: CostModel, shape: GroupedShape, traits: ProblemTraits, sms: int) -> bool:
    """Against a separate activation kernel, which wins where the wide tile leaves most SMs without work."""

    def time(spec: KernelSpec) -> float:
        return estimate_time(model, with_cluster(spec, shape, sms), shape, sms)

    activation_bytes = _ACTIVATION_BYTES * shape.experts * shape.rows * shape.n
    activation = model.grouped.activation_time + activation_bytes / model.memory.bytes_per_us
    fused = gating_spec(traits)
    return fused is not None and time(fused) < min(map(time, grouped_specs(traits, True))) + activation


@functools.lru_cache(maxsize=16)
def _row_counts(experts: int, mean: float, alignment: int, is_padded: bool) -> tuple[float, _RowCounts]:
    """How many experts have any rows, and the likely row counts of those."""
    if is_padded:
        blocks = max(round(experts * mean / alignment), 1)
        active = min(experts, blocks)
        fewer, with_one_more = blocks // active, blocks % active / active
        lengths = (fewer, 1 - with_one_more), (fewer + 1, with_one_more)
        return active, tuple(
            (math.ceil((length - padding) * alignment), chance / len(_PADDING_SHARES))
            for length, chance in lengths
            for padding in _PADDING_SHARES
        )
    expected = max(experts * -math.expm1(-mean), 1)  # As if the counts had a Poisson distribution.
    rows = experts * mean / expected
    return expected, tuple((max(round(rows * factor), 1), 1 / len(_ROW_SPREAD)) for factor in _ROW_SPREAD)


def _m_tiles(model: CostModel, config: HopperConfig, counts: _RowCounts, alignment: int) -> tuple[float, float, float]:
    """The mean and the variance of an expert's tiles along the tokens, and those tiles' mean `k_block_share`."""
    mean = square = share = 0.0
    spec, tokens = config.spec, config.spec.tile.tokens
    for count, chance in counts:
        tiles = ceil_div(align(count, alignment), tokens)
        mean += chance * tiles
        square += chance * tiles * tiles
        share += chance * tiles * k_block_share(model, spec, count, True)
        if config.multicast > 1 and spec.operands.weights.is_scaled and count > tokens and 0 < count % tokens <= 64:
            share -= chance * (1 - model.grouped.half_tile_share)
    return mean, max(square - mean * mean, 0), share / mean
