"""A `Linear` whose weight is a `DTensor`, as `parallelize_module` leaves it. Each rank multiplies its own shard."""

import math
import sys
from typing import Any

import torch
from torch.nn import Module, Parameter

from anygemm.core.dtypes import FP4_DTYPES, NVFP4_WORDS, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.integers import ceil_div
from anygemm.core.views import row_major
from anygemm.formats import nvfp4
from anygemm.formats.records import NVFP4_BLOCK, WHOLE_AXIS
from anygemm.nn.dense import linear
from anygemm.nn.frozen import LAYER, freeze


def is_sharded(tensor: torch.Tensor) -> bool:
    return type(tensor) is not Parameter and hasattr(tensor, "device_mesh")


def managed_by_fsdp(model: Module) -> set[Module]:
    """FSDP holds on to these modules' parameters, and would put them back in place of frozen ones."""
    wrapper = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    return {module for root in model.modules() if isinstance(root, wrapper) for module in root.modules()}


def freeze_sharded(
    weight: Any, block: tuple[int, int], dtype: torch.dtype, scale_dtype: torch.dtype | None, held_scales: Any = None
) -> tuple[Parameter, Parameter]:
    """To the bits that the whole weight would get. The scales are placed like `held_scales`, or else on every rank."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    data, scales = freeze(weight.detach().full_tensor(), block, dtype, scale_dtype)
    mesh = weight.device_mesh
    placements = getattr(held_scales, "placements", [Replicate()] * mesh.ndim)
    data = distribute_tensor(data, mesh, weight.placements, src_data_rank=None)  # type: ignore[assignment]
    scales = distribute_tensor(scales, mesh, placements, src_data_rank=None)  # type: ignore[assignment]
    return Parameter(data, requires_grad=False), Parameter(scales, requires_grad=False)


def sharded_linear(x: Any, weight: Any, scales: Any, bias: Any, block: tuple[int, int]) -> torch.Tensor:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    # Along each axis of the mesh, the placements of x, of the result, and of the gradients of x and the weight.
    last, whole, plans = x.ndim - 1, Replicate(), list[Any]()
    for held, given in zip(weight.placements, x.placements, strict=True):
        if held.is_shard(0):
            plans.append((whole, Shard(last), Partial(), held))
        elif held.is_shard():
            plans.append((Shard(last), Partial(), Shard(last), held))
        elif given.is_shard() and given.dim % x.ndim != last:
            plans.append((given, given, given, Partial()))
        else:
            plans.append((whole,) * 4)
    inputs, outputs, x_grads, weight_grads = zip(*plans, strict=True)
    local = weight.to_local(grad_placements=weight_grads)
    operand = local if scales is None else (local, _local_scales(weight, scales, block))
    y = linear(x.redistribute(placements=inputs).to_local(grad_placements=x_grads), operand)
    shape = torch.Size([*x.shape[:-1], weight.shape[0]])
    result = DTensor.from_local(y, weight.device_mesh, outputs, shape=shape, stride=row_major(shape))
    if bias is None:
        return result
    summed = [whole if each.is_partial() else each for each in outputs]
    return result.redistribute(placements=summed) + bias.to(y.dtype)  # type: ignore[no-any-return]


def _local_scales(weight: Any, scales: Any, block: tuple[int, int]) -> torch.Tensor:
    """Where a shard starts inside a scale block, the scales are repeated for a finer one."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, packing = weight.device_mesh, (1, 2 if weight.dtype in FP4_DTYPES else 1)
    ranks = [
        math.prod(mesh.size(i) for i, each in enumerate(weight.placements) if each.is_shard(axis)) for axis in (0, 1)
    ]
    if scales.dtype == NVFP4_WORDS:
        return _local_words(weight, scales, ranks[1])
    is_even = all(
        ranks[axis] == 1 or weight.shape[axis] * packing[axis] % (ranks[axis] * block[axis]) == 0 for axis in (0, 1)
    )
    if is_even:
        local = scales.redistribute(placements=weight.placements).to_local()
    else:
        local = scales.full_tensor()
        shape, offsets = compute_local_shape_and_global_offset(weight.shape, mesh, weight.placements)
        for axis in (axis for axis in (0, 1) if block[axis] != WHOLE_AXIS):
            start, length = offsets[axis] * packing[axis], shape[axis] * packing[axis]
            finer = math.gcd(start, block[axis])
            local = local.repeat_interleave(block[axis] // finer, axis).narrow(
                axis, start // finer, ceil_div(length, finer)
            )
    return local.contiguous().view(UE8M0) if local.dtype == torch.uint8 else local.contiguous()  # type: ignore[no-any-return]


def _local_words(weight: Any, words: Any, parts: int) -> torch.Tensor:
    """NVFP4's. Each of the `parts` shards of a row needs its global scale."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    mesh, k = weight.device_mesh, 2 * weight.shape[1]
    signed = words.to_local().view(torch.int32)  # Collectives take no uint32.
    signed = DTensor.from_local(signed, mesh, words.placements, shape=words.shape, stride=words.stride())
    if not any(each.is_shard(1) for each in weight.placements):
        return signed.redistribute(placements=weight.placements).to_local().view(NVFP4_WORDS)
    if k % (parts * NVFP4_BLOCK):  # On every rank, or the others would wait for this one.
        raise bad_argument(LAYER, "in_features", f"give each of {parts} ranks a multiple of {NVFP4_BLOCK} for NVFP4", k)
    (rows, _), (row, column) = compute_local_shape_and_global_offset(weight.shape, mesh, weight.placements)
    codes, global_scales = nvfp4.split_scales(signed.full_tensor().narrow(0, row, rows), k // NVFP4_BLOCK)
    return nvfp4.join_scales(codes.narrow(1, 2 * column // NVFP4_BLOCK, k // parts // NVFP4_BLOCK), global_scales)
