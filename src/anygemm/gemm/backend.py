"""What a GEMM back end answers: which products it refuses, what it needs of operands, and how it plans."""

import abc
from typing import Literal, NamedTuple

from anygemm.core.formats import Quantized
from anygemm.core.integers import lowest_bit
from anygemm.core.views import ALIGNMENT, View
from anygemm.formats.conversions import Words
from anygemm.formats.layouts import with_aligned_rows, with_fastest_scales
from anygemm.formats.operands import Operand
from anygemm.formats.records import Format
from anygemm.gemm.problem import (
    MMA_DEPTH,
    GemmOperand,
    GroupedProblem,
    Groups,
    HeadSplits,
    KGroupedProblem,
    KGroups,
    Problem,
    Unscaled,
    quantises_only_weights,
    unfolded_depth,
)
from anygemm.runtime.plan import Plan, Refusal


class Product(NamedTuple):
    """What decides whether a back end can run a product. Sizes and strides never do."""

    kind: Literal["dense", "summed", "grouped", "k_grouped"]
    a_name: str
    a: Format
    b: Format
    out: View | None = None  # Given with `gaps`.
    gaps: HeadSplits | None = None
    depths: KGroups | None = None

    def tensor_core_obstacle(self) -> Refusal | None:
        """Why no back end can multiply it at the speed of tensor cores, if none can."""
        depth = min(self.a.block[-1], self.b.block[-1]) if self.depths else unfolded_depth(self.a, self.b)
        if depth < MMA_DEPTH:
            reason = f"scale blocks of {depth} along K are too fine for tensor cores, so the product is in FP32"
            return Refusal(reason, "Quantise in blocks of 32, 64 or 128 along K")
        if self.depths and self.a.scale is not None:
            alignment = self.depths.alignment
            if alignment % ALIGNMENT or lowest_bit(self.depths.scale_alignment or alignment) < MMA_DEPTH:
                reason = f"groups that start on multiples of {alignment} along K miss the tuned kernel"
                return Refusal(reason, "Align them to a multiple of 32")
        return None


class Needs(NamedTuple):
    """What a back end's kernels need of an operand's data. One that falls short is copied first."""

    contiguous: bool = True  # Along K, or in BF16 along either axis.
    aligned_rows: bool = True
    k_multiple: int = ALIGNMENT  # In values. A copy is padded with zeros.
    abutting_experts: bool = False  # Weights with gates and ups in turn are read as one matrix for all experts.
    gathers_vectors: bool = False  # Gathered tokens are whole 16-byte vectors, with a 32-bit stride.
    words: tuple[Words, ...] = ("mxfp4",)  # Other scales are widened to FP32.


class GemmBackend(abc.ABC):
    """The defaults suit a kernel that loads 16 bytes at a time, and that fuses nothing."""

    def refusal(self, product: Product) -> Refusal | None:
        return None

    def needs(self, a: Format, b: Format) -> Needs:
        """Of both operands of a product that it has not refused."""
        k_multiple = ALIGNMENT * max(a.values_per_item, b.values_per_item)
        if quantises_only_weights(a, b):
            return Needs(k_multiple=k_multiple, words=("mxfp4", "mxfp8", "nvfp4"))
        return Needs(
            k_multiple=k_multiple, words=("mxfp4", "nvfp4") if unfolded_depth(a, b) >= MMA_DEPTH else ("mxfp4",)
        )

    def prepare(self, weight: Quantized, weight_format: Format, weight_only: bool) -> Quantized:
        """The same values in the form that it reads fastest, made once at load time.

        A call is planned from dtypes, shapes and strides alone, so a reordered weight must differ from a plain one
        in those.
        """
        return Quantized(with_aligned_rows(weight.data), with_fastest_scales(weight, weight_format, weight_only))

    def is_weight_only(self, plan: Plan, rows: float, weight: Operand) -> bool:
        """Whether it multiplies this many float tokens by the weight as they are, in `plan_dense` or `plan_grouped`.

        A grouped product is then one of `moe`, and can gather its tokens and fuse the activation.
        """
        return False

    def quantises_tokens(self, plan: Plan, tokens: Unscaled, weight: Operand) -> bool:
        """Whether `plan_dense` takes these float tokens, to quantise them in blocks of 128, and gains by that."""
        return False

    def fuses_gating(self, plan: Plan, a_block: int, b: GemmOperand, groups: Groups) -> bool:
        """Whether `plan_grouped` takes a `GatedEpilogue` here, and gains by it over a separate activation."""
        return False

    def gathers_floats(self, b: Operand, groups: Groups) -> bool:
        """Like `gathers`, in a weight-only product."""
        return True

    def gathers(self, b: GemmOperand, groups: Groups) -> bool:
        """Whether `plan_grouped` takes `sources`, and is faster with them than after a kernel that sorts the rows."""
        return False

    @abc.abstractmethod
    def plan_dense(self, plan: Plan, problem: Problem) -> None: ...

    @abc.abstractmethod
    def plan_grouped(self, plan: Plan, problem: GroupedProblem) -> None: ...

    @abc.abstractmethod
    def plan_k_grouped(self, plan: Plan, problem: KGroupedProblem) -> None: ...
