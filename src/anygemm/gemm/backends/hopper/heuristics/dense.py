"""Choose the configuration of a dense GEMM with `m` tokens and `n` features, or of a batch of them."""

import functools
import math
import operator
from collections.abc import Iterator

from anygemm.core.device import Device
from anygemm.core.integers import align, ceil_div
from anygemm.gemm.backends.hopper.heuristics.candidates import kernel_specs
from anygemm.gemm.backends.hopper.heuristics.config import HopperConfig, ProblemTraits
from anygemm.gemm.backends.hopper.heuristics.cost_model import (
    CostModel,
    k_block_share,
    last_store_time,
    soft_maximum,
    tile_overhead,
    traffic,
)
from anygemm.gemm.backends.hopper.heuristics.stages import MIN_STAGES, lay_out_smem, split_k_bytes
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec

_SPLITS = (2, 3, 4, 6, 8)
_MULTICAST_MIN_K = 4096  # From here on multicast also gains in a single wave, and with narrower tiles.

_time_of = operator.itemgetter(0)


def choose_config(
    model: CostModel, m: int, n: int, k: int, traits: ProblemTraits, device: Device, sms: int, deterministic: bool
) -> HopperConfig:
    """The fastest of `configs` at `round_m(m)`, without split-K if it must be `deterministic`.

    The kernel is chosen for the whole GPU and only its cluster for `sms`, so a new SM budget compiles nothing.
    """
    return _choose(model, round_m(m), n, k, traits, device, sms, deterministic)


def round_m(m: int) -> int:
    """Token counts that round alike get the same configuration, so a sweep over M need not choose for each."""
    return align(m, 16 if m <= 512 else 64)


def configs(m: int, n: int, k: int, traits: ProblemTraits, device: Device, sms: int) -> Iterator[HopperConfig]:
    """Every candidate for this problem."""
    for spec in kernel_specs(traits):
        if m <= _max_tokens(spec):
            yield from cluster_configs(spec, m, n, k, traits, device, sms)


def cluster_configs(
    spec: KernelSpec, m: int, n: int, k: int, traits: ProblemTraits, device: Device, sms: int
) -> Iterator[HopperConfig]:
    """The candidates with this kernel: multicast where it may gain, no cluster, and each split-K that fits one wave."""
    plain = HopperConfig(spec)
    m_tiles, n_tiles = plain.cluster_tiles(m, n)
    may_gain = _multicasts(spec, m_tiles, n_tiles, sms) or _block_scaled_multicasts(spec, m_tiles, n_tiles, k, sms)
    if sms % 2 == 0 and may_gain:
        yield HopperConfig(spec, multicast=2)  # First, so that it wins a tie: it moves a third less through L2.
    yield plain
    for split_k in _SPLITS if 2 * m_tiles * n_tiles <= sms and _gains_from_split_k(spec) else ():
        is_one_wave = m_tiles * n_tiles <= min(device.clusters[split_k - 1], sms // split_k)
        if is_one_wave and 2 * split_k * spec.mainloop.block_k <= k:
            smem, _ = lay_out_smem(spec, split_k, traits.tma_store_itemsize, device.shared_memory)
            if smem.stages >= MIN_STAGES:
                yield HopperConfig(spec, split_k)


def estimate_time(model: CostModel, config: HopperConfig, m: int, n: int, k: int, sms: int) -> float:
    """In microseconds, without what every configuration takes, such as the launch."""
    (spec, split_k, multicast), (m_tiles, n_tiles) = config, config.cluster_tiles(m, n)
    block_k, costs = spec.mainloop.block_k, model.dense
    tiles, k_blocks = m_tiles * n_tiles * multicast * split_k, ceil_div(ceil_div(k, block_k), split_k)
    mainloop_time = k_blocks * model.k_block_times[spec.name] * k_block_share(model, spec, m, False)
    compute_time = ceil_div(tiles, sms) * (mainloop_time + tile_overhead(model, spec))

    # A last wave of few tiles cannot use all of DRAM's bandwidth, and takes as long as one SM needs for its weights.
    memory_time = traffic(spec, m, n, k) / model.memory.bytes_per_us
    last_wave = memory_time * ((tiles - 1) % sms + 1) / tiles
    weight_bytes = spec.features * k_blocks * block_k * spec.operands.weights.stored_bytes
    memory_time += max(weight_bytes / model.memory.sm_bytes_per_us - last_wave, 0)

    reduction = costs.split_k_time + split_k_bytes(spec, split_k) * costs.split_k_byte_time if split_k > 1 else 0
    return soft_maximum(compute_time, memory_time, costs.sharpness) + last_store_time(model, spec) + reduction


@functools.lru_cache(maxsize=4096)
def choose_batch_config(
    model: CostModel, count: int, m: int, n: int, k: int, traits: ProblemTraits, device: Device, sms: int
) -> HopperConfig:
    """For `count` products of one shape in one launch, which never splits K."""

    def time(config: HopperConfig) -> float:
        return estimate_time(model, config, count * align(m, config.spec.tile.block_m), n, k, device.sms)

    best = min(map(HopperConfig, kernel_specs(traits)), key=time)
    m_tiles, n_tiles = best.cluster_tiles(m, n)
    return (
        best._replace(multicast=2) if sms % 2 == 0 and _multicasts(best.spec, m_tiles, count * n_tiles, sms) else best
    )


@functools.lru_cache(maxsize=4096)
def _choose(
    model: CostModel, m: int, n: int, k: int, traits: ProblemTraits, device: Device, sms: int, deterministic: bool
) -> HopperConfig:
    def fastest(spec: KernelSpec, sms: int) -> tuple[float, HopperConfig]:
        candidates = cluster_configs(spec, m, n, k, traits, device, sms)
        allowed = (config for config in candidates if config.split_k == 1 or not deterministic)
        return min([(estimate_time(model, config, m, n, k, sms), config) for config in allowed], key=_time_of)

    # Engines sweep thousands of sizes. The large tiles come first, as their times rule out most of the others.
    least = math.inf
    for spec, max_tokens, element_time in _lower_bounds(model, traits, k):
        if m <= max_tokens and m * n * element_time <= least * device.sms:
            time, config = fastest(spec, device.sms)
            if time <= least:
                least, best = time, config
    return best if sms == device.sms else fastest(best.spec, sms)[1]


@functools.lru_cache(maxsize=256)
def _lower_bounds(model: CostModel, traits: ProblemTraits, k: int) -> list[tuple[KernelSpec, float, float]]:
    """Each kernel from the largest, with its most tokens and the least time that an SM spends on one output element."""
    bounds = []
    for spec in reversed(kernel_specs(traits)):
        mainloop_time = ceil_div(k, spec.mainloop.block_k) * model.k_block_times[spec.name]
        tile_time = mainloop_time * k_block_share(model, spec, 0, False) + tile_overhead(model, spec)
        bounds.append((spec, _max_tokens(spec), tile_time / (spec.tile.block_m * spec.tile.block_n)))
    return bounds


def _max_tokens(spec: KernelSpec) -> float:
    """Swap-AB serves one tile of tokens. In FP8 and BF16, beyond 16 it gains too little to be worth another kernel."""
    tile = spec.tile
    if not tile.swap_ab or spec.operands.weights.is_weight_only:
        return math.inf
    return tile.tokens if spec.mainloop.expands_in_registers or tile.tokens == 16 else 0


def _multicasts(spec: KernelSpec, m_tiles: int, n_tiles: int, sms: int) -> bool:
    """For the widest tile over several waves, and for two 64x128 tiles that stand in for one of 128x128."""
    if (spec.tile.block_m, spec.tile.block_n) == (64, 128) and not spec.mainloop.expands_in_smem:
        return m_tiles == 2
    return spec.schedule.can_multicast and m_tiles % 2 == 0 and m_tiles * n_tiles > sms


def _block_scaled_multicasts(spec: KernelSpec, m_tiles: int, n_tiles: int, k: int, sms: int) -> bool:
    """Further cases, which gain 1% to 5% where FP8 weights have scales in blocks."""
    tile = spec.tile
    if spec.operands.scale_n == 1 or spec.mainloop.expands_in_smem:
        return False
    if tile.block_m == 64:
        return m_tiles == 2 and tile.block_n >= 64
    if tile.block_n == 128 and m_tiles > 2 and m_tiles * n_tiles <= sms:
        return False  # Such a wave gains nothing on an H200, and at 512x4096x7168 takes 17% longer on an H100.
    return m_tiles % 2 == 0 and k >= _MULTICAST_MIN_K and tile.block_n in (128, 160, 256)


def _gains_from_split_k(spec: KernelSpec) -> bool:
    """One FP8 warpgroup with one partial accumulator idles the tensor cores as it promotes: a narrower tile wins."""
    idles = spec.operands.weights.family == "fp8" and spec.warps.consumers == 4 and spec.partial_buffers == 1
    return spec.schedule.can_split_k and not idles
