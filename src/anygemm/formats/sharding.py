"""`shard`: one rank's part of a quantised weight, in plain PyTorch."""

import itertools
from collections.abc import Sequence

import torch

from anygemm.core.checks import check_count, is_integer
from anygemm.core.dtypes import PACKED_UE8M0, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.core.integers import ceil_div
from anygemm.formats import nvfp4
from anygemm.formats.backends.reference import word_bytes
from anygemm.formats.narrow_floats import reinterpret, to_bits
from anygemm.formats.operands import could_be_nvfp4
from anygemm.formats.records import BLOCKS, NVFP4_BLOCK
from anygemm.formats.stated import describe_pair
from anygemm.formats.words import is_single_word, with_default_block


def shard(weight: Pair, rank: int, world_size: int, *, dim: int, parts: int | Sequence[int] = 1) -> Quantized:
    """Take one of `world_size` equal slices of a quantised weight, with exactly its values.

    Where slices end inside a scale block, the scales are repeated for a finer block, the same on every rank.

    That block is the largest power of two that divides every slice's length. Under 32 along K it is a slow path. With
    DeepGEMM's names, leave `recipe` unset or give the new block. This is plain PyTorch, so it runs on any device.

    Args:
        weight: A pair `(data, scales)`, such as [N, K] or [experts, N, K].
        rank: Which slice, from 0.
        world_size: How many there are.
        dim: The axis to split: -2 for outputs, -1 for inputs.
        parts: For weights that are fused along `dim`: how many equal ones, or their lengths in values. Each is
            split by itself, so 2 gives a rank its gate rows and then its up rows.

    Returns:
        A contiguous copy. Scales come back as `float8_e8m0fnu` if they are packed and split along K, or are uint8
        and would pass for NVFP4's.
    """
    data, scales = split_pair("shard", "weight", weight)
    operand = describe_pair("shard", data, scales)
    shape, block = operand.shape, operand.block
    if not is_integer(dim) or not -data.ndim <= dim < data.ndim:
        raise bad_argument("shard", "dim", f"be an axis of a weight of shape {list(data.shape)}", repr(dim))
    dim %= data.ndim
    slices = _slices(_part_lengths(parts, shape[dim]), rank, world_size)
    if operand.format.is_nvfp4:
        return _shard_nvfp4(Quantized(data, scales), slices, dim)
    keeps_block = world_size == 1 or shape[dim] <= block[dim]
    packing = operand.format.values_per_item if dim == data.ndim - 1 else 1
    if any(length % packing for _, length in slices):
        expected = "leave each part an even number of FP4 values, as a byte holds two"
        raise bad_argument("shard", "world_size", expected, f"lengths {[length for _, length in slices]}")

    codes = to_bits(data.detach())
    pieces = [codes.narrow(dim, start // packing, length // packing) for start, length in slices]
    data = reinterpret(torch.cat(pieces, dim).contiguous(), data.dtype)
    scales, dtype = to_bits(scales.detach()), scales.dtype
    scales = scales if scales.ndim == data.ndim else scales.reshape(operand.scales.shape)
    if scales.dtype == PACKED_UE8M0 and dim == data.ndim - 1:
        scales, dtype = word_bytes(scales), UE8M0  # The shape of words cannot state a fine block along a short K.
    step = block[dim] if keeps_block else finer_block(block[dim], [length for _, length in slices])
    if keeps_block:
        kept = torch.arange(ceil_div(data.shape[dim] * packing, block[dim]), device=data.device)
    else:
        firsts = [torch.arange(start, start + length, step, device=data.device) for start, length in slices]
        kept = torch.cat(firsts) // block[dim]
    scales = scales.index_select(dim, kept).contiguous()
    if is_single_word(dtype, scales.shape):
        return Quantized(data, with_default_block(scales))  # With any other block, the weight was refused.
    k, depth = (data.shape[-1] * packing, step) if dim == data.ndim - 1 else (shape[-1], block[-1])
    dtype = (
        UE8M0
        if dtype == torch.uint8 and operand.format.values_per_item > 1 and could_be_nvfp4(dtype, k, depth)
        else dtype
    )
    return Quantized(data, reinterpret(scales, dtype))


def _shard_nvfp4(weight: Quantized, slices: Sequence[tuple[int, int]], dim: int) -> Quantized:
    """A slice of K must hold whole blocks, as no kernel reads finer ones. All ranks' slices are equally long."""
    data, k = to_bits(weight.data.detach()), 2 * weight.data.shape[-1]
    codes, global_scales = nvfp4.split_scales(weight.scales, ceil_div(k, NVFP4_BLOCK))

    def take(tensor: torch.Tensor, values: int) -> torch.Tensor:
        return torch.cat([tensor.narrow(dim, start // values, ceil_div(n, values)) for start, n in slices], dim)

    if dim < data.ndim - 1:
        data, codes, global_scales = (take(tensor, 1) for tensor in (data, codes, global_scales))
    elif slices != [(0, k)] and any(length % NVFP4_BLOCK for _, length in slices):
        expected = f"leave each part of NVFP4 a multiple of {NVFP4_BLOCK} values along K"
        raise bad_argument("shard", "world_size", expected, f"lengths {[length for _, length in slices]}")
    else:
        data, codes = take(data, 2), take(codes, NVFP4_BLOCK)
    return Quantized(reinterpret(data.contiguous(), weight.data.dtype), nvfp4.join_scales(codes, global_scales))


def finer_block(block: int, lengths: Sequence[int]) -> int:
    """The largest block within `block` that divides all lengths. As it does, the scales' shape gives it back."""
    return max(size for size in BLOCKS if size <= block and all(length % size == 0 for length in lengths))


def _part_lengths(parts: int | Sequence[int], length: int) -> list[int]:
    if isinstance(parts, (tuple, list)):
        lengths = [check_count("shard", "each of parts", part) for part in parts]
    else:
        count = check_count("shard", "parts", parts)
        divides = count > 0 and length % count == 0  # Before a list is made, as the count may be huge.
        lengths = [length // count for _ in range(count if length else 1)] if divides else []
    if not lengths or sum(lengths) != length:
        expected = f"be a count that divides the {length} along dim, or lengths that add up to it"
        raise bad_argument("shard", "parts", expected, repr(parts))
    return lengths


def _slices(lengths: Sequence[int], rank: int, world_size: int) -> list[tuple[int, int]]:
    """The start and length of the rank's slice of each part."""
    rank, world_size = check_count("shard", "rank", rank), check_count("shard", "world_size", world_size)
    if rank >= world_size:
        raise bad_argument("shard", "rank", f"be below the world_size of {world_size}", rank)
    if any(length % world_size for length in lengths):
        raise bad_argument("shard", "world_size", f"divide the length of each part, {list(lengths)}", world_size)
    parts = zip(itertools.accumulate(lengths), lengths, strict=True)
    return [(end - length + rank * (length // world_size), length // world_size) for end, length in parts]
