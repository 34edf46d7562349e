"""A layer's weights: their checks, the choice of the GEMM back end, and the copies that this back end needs."""

from typing import NamedTuple

import torch

from anygemm.core.activations import projections
from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.dtypes import SCALES_PER_WORD, UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.experts.activation import check_bias
from anygemm.experts.arguments import LayerOptions, LayerTensors
from anygemm.experts.records import Activator
from anygemm.experts.workspace import LayerSizes
from anygemm.formats.conversions import align_rows
from anygemm.formats.operands import Operand, describe_operand, shape_of, value_shape
from anygemm.formats.records import BF16, ROW_FP8, Format
from anygemm.gemm.backend import GemmBackend, Product
from anygemm.gemm.backends import choose_backend
from anygemm.gemm.operands import float_tokens, gatherable_tokens, loadable_experts
from anygemm.gemm.preparation import is_in_blocks
from anygemm.gemm.problem import GemmOperand, RowOrder, Unscaled
from anygemm.runtime.plan import Plan


class Experts(NamedTuple):
    """The checked weights, as the caller stores them."""

    w13: GemmOperand
    w2: GemmOperand
    activator: Activator

    @property
    def is_bf16(self) -> bool:
        """Nothing in the layer is quantised."""
        return isinstance(self.w2, Unscaled)

    def sizes(self, top_k: int, is_weight_only: bool = False) -> LayerSizes:
        experts, hidden, intermediate = self.w2.shape
        flags = self.is_bf16, is_weight_only, self.activator.is_fusable
        return LayerSizes(top_k, experts, hidden, intermediate, *flags, projections(self.activator.activation))


class PreparedExperts(NamedTuple):
    """The back end of both GEMMs, and the weights in a form that it can load. Their K may be padded with zeros."""

    gemm: GemmBackend
    w13: GemmOperand
    w2: GemmOperand
    activator: Activator


def describe_experts(plan: Plan, views: LayerTensors, options: LayerOptions) -> Experts:
    """Check the weights and biases against each other, the activation and the tokens' width."""
    name = plan.operation
    w13, w2 = _merged(plan, "w13", views.w13, views.w13_scales), _merged(plan, "w2", views.w2, views.w2_scales)
    activator = Activator(options.activation, bool(options.interleaved), views.w13_bias)
    is_bf16 = views.w13_scales is None and views.w2_scales is None
    for argument, data, scales in (("w13", w13, views.w13_scales), ("w2", w2, views.w2_scales)):
        if scales is None and not (is_bf16 and data.dtype == torch.bfloat16):
            expected = "be a pair (data, scales), unless both weights are BF16 tensors"
            raise bad_argument(name, argument, expected, f"{data.dtype} with no scales")
    _check_shapes(name, views.x, w13, w2, projections(options.activation))
    for argument, bias, weight in (("w13_bias", views.w13_bias, w13), ("w2_bias", views.w2_bias, w2)):
        if bias is not None:
            check_bias(name, argument, bias, weight.shape[:2])
    if is_bf16:
        check_dtype(name, "x, with BF16 weights,", views.x.dtype, (torch.bfloat16,))
        return Experts(Unscaled(w13), Unscaled(w2), activator)
    first = _describe_pair(plan, "w13", w13, views.w13_scales, views.w13.ndim == 4)
    return Experts(first, _describe_pair(plan, "w2", w2, views.w2_scales, views.w2.ndim == 4), activator)


def prepare_experts(plan: Plan, experts: Experts, tokens: Format, options: LayerOptions) -> PreparedExperts:
    """Choose the back end of both GEMMs, and make any copies of the weights once for all chunks."""
    w13, w2, activator = experts
    activated = BF16 if tokens == BF16 else ROW_FP8
    products = Product("grouped", "x", tokens, w13.format), Product("grouped", "the activation", activated, w2.format)
    gemm = choose_backend(plan, *products)
    w2 = loadable_experts(plan, "w2", w2, gemm.needs(activated, w2.format))
    needs, is_reordered = gemm.needs(tokens, w13.format), RowOrder(*options.w13_order).data_run
    w13 = loadable_experts(plan, "w13", w13, needs, "k_last" if is_reordered else "either")
    return PreparedExperts(gemm, w13, w2, activator)


def prepare_tokens(plan: Plan, x: GemmOperand, experts: PreparedExperts) -> GemmOperand:
    """Make any copy that the first GEMM needs of tokens that are already in its format, once for all chunks."""
    if isinstance(x, Operand):
        return gatherable_tokens(plan, "x", x, experts.gemm.needs(x.format, experts.w13.format))
    if isinstance(experts.w13, Operand):
        return float_tokens(plan, "x", x.data, experts.w13)
    return Unscaled(plan.flatten("x", x.data))


def _merged(plan: Plan, name: str, data: View, scales: View | None) -> View:
    """MXFP4's blocks as rows of bytes. Any other data stays as it is."""
    if scales is None or not is_in_blocks(data.shape, data.dtype, scales.shape):
        return data
    *leading, blocks, width = data.shape
    if data.numel and blocks > 1 and data.strides[2] != width * data.strides[3]:
        plan.miss_tuned_path(f"the blocks of {name} lie apart, so each call copies it", "Make it contiguous")
        copy = plan.allocate(data.shape, data.dtype)
        plan.copy(f"copy {name} to merge its blocks", copy.as_bytes(), data.as_bytes())
        data = copy
    return data._replace(shape=(*leading, blocks * width), strides=(*data.strides[:2], data.strides[3]))


def _check_shapes(operation: str, x: View, w13: View, w2: View, parts: int) -> None:
    if w13.ndim != 3 or w13.shape[1] % parts:
        expected = f"have shape [local experts, {'2I' if parts == 2 else 'I'}, H]"
        if w13.ndim == 4:
            expected += ", or MXFP4 blocks [..., H/32, 16] with a scale for each"
        raise bad_argument(operation, "w13", expected, list(w13.shape))
    (experts, rows, hidden), for_w13 = value_shape(w13), f"for w13 of {shape_of(w13)}"
    if value_shape(w2) != (experts, hidden, rows // parts):
        expected = f"have shape {[experts, hidden, rows // parts]} {for_w13}"
        raise bad_argument(operation, "w2", f"{expected} and {'a' if parts == 2 else 'no'} gate", shape_of(w2))
    if value_shape(x)[-1] != hidden:
        raise bad_argument(operation, "x", f"have {hidden} columns {for_w13}", shape_of(x))
    check_lengths(operation, "w13", (experts, rows, hidden))


def _describe_pair(plan: Plan, name: str, data: View, scales: View, was_in_blocks: bool) -> Operand:
    """Kernels load exponents four at a time, and rows of gpt-oss's 90 do not start on such words."""
    weight = describe_operand(plan.operation, name, data, scales)
    if not (was_in_blocks and data.numel and weight.scales.dtype == UE8M0) or weight.scales.as_words():
        return weight
    reason = f"the scales of {name} do not lie in whole 4-byte words, so each call copies them"
    plan.miss_tuned_path(reason, "Pass the pair through anygemm.prepare once, which shares its data")
    padded = align_rows(plan, f"copy the scales of {name} into words", weight.scales.as_bytes(), SCALES_PER_WORD)
    return weight._replace(scales=padded._replace(dtype=UE8M0))
