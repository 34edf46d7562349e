"""A layer's weights: their checks, the choice of the GEMM back end, and the copies that this back end needs."""

from typing import NamedTuple

import torch

from anygemm.core.checks import check_dtype, check_lengths
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.experts.arguments import LayerTensors
from anygemm.experts.workspace import LayerSizes
from anygemm.formats.operands import Operand, describe_operand, shape_of, value_shape
from anygemm.formats.records import BF16, ROW_FP8, Format
from anygemm.gemm.backend import GemmBackend, Product
from anygemm.gemm.backends import choose_backend
from anygemm.gemm.operands import float_tokens, gatherable_tokens, loadable_experts
from anygemm.gemm.problem import GemmOperand, Unscaled
from anygemm.runtime.plan import Plan


class Experts(NamedTuple):
    """The checked weights, as the caller stores them."""

    w13: GemmOperand
    w2: GemmOperand

    @property
    def is_bf16(self) -> bool:
        """Nothing in the layer is quantised."""
        return isinstance(self.w2, Unscaled)

    def sizes(self, top_k: int, is_weight_only: bool = False) -> LayerSizes:
        experts, hidden, intermediate = self.w2.shape
        return LayerSizes(top_k, experts, hidden, intermediate, self.is_bf16, is_weight_only)


class PreparedExperts(NamedTuple):
    """The back end of both GEMMs, and the weights in a form that it can load. Their K may be padded with zeros."""

    gemm: GemmBackend
    w13: GemmOperand
    w2: GemmOperand


def describe_experts(operation: str, views: LayerTensors, allows_bf16: bool) -> Experts:
    """Check the weights against each other and against the tokens' width."""
    _check_shapes(operation, views.x, views.w13, views.w2)
    if allows_bf16 and views.w13_scales is None and views.w2_scales is None:
        for argument, view in (("x", views.x), ("w13", views.w13), ("w2", views.w2)):
            check_dtype(operation, argument, view.dtype, (torch.bfloat16,))
        return Experts(Unscaled(views.w13), Unscaled(views.w2))
    w13 = _describe_pair(operation, "w13", views.w13, views.w13_scales)
    return Experts(w13, _describe_pair(operation, "w2", views.w2, views.w2_scales))


def prepare_experts(plan: Plan, experts: Experts, tokens: Format) -> PreparedExperts:
    """Choose the back end of both GEMMs, and make any copies of the weights once for all chunks."""
    w13, w2 = experts
    activated = BF16 if tokens == BF16 else ROW_FP8
    products = Product("grouped", "x", tokens, w13.format), Product("grouped", "the activation", activated, w2.format)
    gemm = choose_backend(plan, *products)
    w2 = loadable_experts(plan, "w2", w2, gemm.needs(activated, w2.format))
    w13 = loadable_experts(plan, "w13", w13, gemm.needs(tokens, w13.format), "k_last")
    return PreparedExperts(gemm, w13, w2)


def prepare_tokens(plan: Plan, x: GemmOperand, experts: PreparedExperts) -> GemmOperand:
    """Make any copy that the first GEMM needs of tokens that are already in its format, once for all chunks."""
    if isinstance(x, Operand):
        return gatherable_tokens(plan, "x", x, experts.gemm.needs(x.format, experts.w13.format))
    if isinstance(experts.w13, Operand):
        return float_tokens(plan, "x", x.data, experts.w13)
    return Unscaled(plan.flatten("x", x.data))


def _check_shapes(operation: str, x: View, w13: View, w2: View) -> None:
    if w13.ndim != 3 or w13.shape[1] % 2:
        raise bad_argument(operation, "w13", "have shape [local experts, 2I, H]", list(w13.shape))
    (experts, rows, hidden), for_w13 = value_shape(w13), f"for w13 of {shape_of(w13)}"
    if value_shape(w2) != (experts, hidden, rows // 2):
        raise bad_argument(operation, "w2", f"have shape {[experts, hidden, rows // 2]} {for_w13}", shape_of(w2))
    if value_shape(x)[-1] != hidden:
        raise bad_argument(operation, "x", f"have {hidden} columns {for_w13}", shape_of(x))
    check_lengths(operation, "w13", (experts, rows, hidden))


def _describe_pair(operation: str, name: str, data: View, scales: View | None) -> Operand:
    if scales is None:
        raise bad_argument(operation, f"the scales of {name}", "be a tensor", "NoneType")
    return describe_operand(operation, name, data, scales)
