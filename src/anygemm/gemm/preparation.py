"""`prepare`: do to a weight once, at load time, what each call would otherwise repeat."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from anygemm.core import settings
from anygemm.core.checks import check_dense
from anygemm.core.dtypes import FP4_DTYPES
from anygemm.core.formats import Pair, Quantized, split_pair
from anygemm.formats.records import MX_BLOCK, Format
from anygemm.formats.stated import describe_pair, to_plain_pair
from anygemm.gemm.backends import BACKENDS
from anygemm.runtime.backends import eligible_backends, planning_device
from anygemm.runtime.gradients import block_backward
from anygemm.runtime.plan import Plan


class Prepared(NamedTuple):
    """A weight in the form that its back end reads fastest. It is accepted wherever a pair is."""

    data: torch.Tensor
    scales: torch.Tensor

    @property
    def format(self) -> Format:
        """As it is now held."""
        return describe_pair("Prepared.format", self.data, self.scales).format


def is_in_blocks(shape: Sequence[int], dtype: torch.dtype, scales_shape: Sequence[int]) -> bool:
    """Whether FP4 data is [experts, N, K/32, 16] with a scale for each block, as in gpt-oss's checkpoints."""
    return dtype in FP4_DTYPES and len(shape) == 4 and tuple(shape) == (*scales_shape, MX_BLOCK // 2)


def prepare(weight: Pair, format: Format | None = None) -> Prepared:  # noqa: A002 - the field's word.
    """Lay out a quantised weight for the GEMMs, so that no call converts its scales or copies its data.

    MXFP4's and NVFP4's scales are packed into column-major words, as are MXFP8's under the `weight_only` setting.
    Others are widened to FP32. Data whose rows are not contiguous and aligned is copied. What needs no change is
    shared with `weight`, and nothing else of `weight` is kept.

    The values stay exactly the same, except that a global scale outside NVFP4 is multiplied in, in FP32.

    Args:
        weight: A pair `(data, scales)` of shape [..., N, K], in FP8 or FP4, or MXFP4 blocks [E, N, K/32, 16].
        format: How it is stored, where its dtypes and shapes do not say: for NVFP4, or for a single packed word
            in each row. By default it is inferred as in `linear`.

    Returns:
        A pair for `linear`, `grouped_linear`, `moe` and DeepGEMM's GEMMs, which need no recipe for it.
    """
    name = "prepare"
    data, scales = split_pair(name, "weight", weight)
    if is_in_blocks(check_dense(name, "the data of weight", data).shape, data.dtype, getattr(scales, "shape", ())):
        data = data.flatten(2)
    if format is not None:
        data, scales = to_plain_pair(name, data, scales, format)
    operand = describe_pair(name, data, scales)
    held, scales = operand.format, scales if scales.numel() == 1 else scales.reshape(operand.scales.shape)
    current = settings.current()
    device = planning_device(name, data.device, current)
    plan = Plan(name, device, current, *eligible_backends(name, device, current), inputs=0)
    backend = plan.preferred(BACKENDS)
    prepared = Prepared(*backend.prepare(Quantized(data.detach(), scales.detach()), held, bool(current.weight_only)))
    block_backward(name, prepared, (), [tensor for tensor in (data, scales) if tensor.grad_fn is not None])
    return prepared
