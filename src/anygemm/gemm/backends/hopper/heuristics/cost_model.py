"""The constants that are fitted to a card, and the terms that the dense and the grouped estimates share.

An estimate sets a tile's compute time, from a measured time for each K block, against the time to move its bytes, and
counts whole waves. Times are in microseconds.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from anygemm.core.integers import align
from anygemm.gemm.backends.hopper.spec.kernel import KernelSpec


class MemoryCosts(NamedTuple):
    bytes_per_us: float  # Between DRAM and the whole GPU.
    sm_bytes_per_us: float  # The most that one SM can draw.


class TileCosts(NamedTuple):
    fixed_time: float  # For each tile.
    element_time: float  # For each element of each tile.
    odd_width_factor: float  # Multiplies `element_time` where BLOCK_N is not a multiple of 128.
    stacked_factor: float  # Multiplies it where a stacked tile's second subtile waits for the store of the first.
    last_store_time: float  # For each element of a CTA's last tile, whose store overlaps no MMA.
    one_warpgroup_share: float  # The share of a K block's time that remains when one of two warpgroups has no rows.
    expansion_share: float  # With expansion in registers, the share of it that does not grow with the tokens.


class DenseCosts(NamedTuple):
    sharpness: float  # For `soft_maximum`.
    split_k_time: float  # For any split-K reduction.
    split_k_byte_time: float  # For each byte that a CTA receives in it.


class GroupedCosts(NamedTuple):
    sharpness: float  # For `soft_maximum`.
    tail_share: float  # How long the last CTAs run alone, as a share of a tile's compute time.
    multicast_factor: float  # Multiplies a K block's time.
    half_tile_share: float  # Of a tile's cost, where a cluster lets one of its warpgroups idle, which saves power.
    swap_ab_factor: float  # Multiplies the time to move the bytes.
    overflow_factor: float  # Added to that for each further tile of an expert, as its CTA asks DRAM for nothing new.
    activation_time: float  # The launch that a fused activation saves, apart from its traffic.


_SECTIONS = ("memory", "tile", "dense", "grouped")


@dataclasses.dataclass(frozen=True, eq=False)  # Hashed by identity, as it is a key of the planners' caches.
class CostModel:
    card: str  # A part of the name of the devices that it was fitted to.
    k_block_times: Mapping[str, float]  # By `KernelSpec.name`.
    memory: MemoryCosts
    tile: TileCosts
    dense: DenseCosts
    grouped: GroupedCosts

    def constants(self) -> dict[str, float]:
        """Every constant, by a name such as "tile.fixed_time" or "k_block_times.fp8 128x256"."""
        sections = {"k_block_times": self.k_block_times} | {name: getattr(self, name)._asdict() for name in _SECTIONS}
        return {f"{section}.{key}": value for section, values in sections.items() for key, value in values.items()}

    def with_constants(self, constants: Mapping[str, float]) -> "CostModel":
        """A copy with these constants changed."""
        if unknown := constants.keys() - self.constants().keys():
            raise KeyError(f"the cost model has no constants {sorted(unknown)}")
        changes: dict[str, Any] = {"k_block_times": dict(self.k_block_times)}
        for name, value in constants.items():
            section, key = name.split(".")
            if section in _SECTIONS:
                changes[section] = changes.get(section, getattr(self, section))._replace(**{key: value})
            else:
                changes[section][key] = value
        return dataclasses.replace(self, **changes)


def tile_overhead(model: CostModel, spec: KernelSpec) -> float:
    """The time of a tile beyond its K blocks."""
    costs, block_n = model.tile, spec.tile.block_n
    factor = costs.stacked_factor if spec.mainloop.reuses_b_scales else costs.odd_width_factor if block_n % 128 else 1
    return costs.fixed_time + spec.tile.block_m * block_n * costs.element_time * factor


def last_store_time(model: CostModel, spec: KernelSpec) -> float:
    return spec.tile.block_m * spec.tile.block_n * model.tile.last_store_time


def k_block_share(model: CostModel, spec: KernelSpec, tokens: int, is_grouped: bool) -> float:
    """The share of a K block's full time that it takes in a matrix with this many tokens."""
    if spec.mainloop.expands_in_registers:
        fixed = model.tile.expansion_share
        return fixed + (1 - fixed) * min(align(tokens, 8) / spec.tile.tokens, 1)
    return model.tile.one_warpgroup_share if is_grouped and tokens <= 64 and spec.tile.tokens == 128 else 1


def traffic(spec: KernelSpec, m: float, n: int, k: int, matrices: float = 1) -> float:
    """The bytes of `m` tokens, of their BF16 results, and of so many weight matrices."""
    weights = spec.operands.weights
    return (m * weights.mma_bytes + matrices * n * weights.stored_bytes) * k + 2 * m * n


def soft_maximum(compute_time: float, memory_time: float, sharpness: float) -> float:
    """The time for both when they overlap: the longer one, and somewhat more where the two are close."""
    return math.pow(compute_time**sharpness + memory_time**sharpness, 1 / sharpness)
