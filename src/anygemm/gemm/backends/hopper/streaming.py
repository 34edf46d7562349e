"""When `linear` quantises its tokens inside the streaming kernel, and that kernel's tiles and launch."""

import dataclasses

import torch

from anygemm.core.device import Device
from anygemm.core.dtypes import FP8
from anygemm.core.integers import ceil_div, log2
from anygemm.core.views import ALIGNMENT, View
from anygemm.formats.operands import Operand
from anygemm.formats.scheme import Scheme
from anygemm.gemm.backends.hopper.arguments import StreamedWeightArgs
from anygemm.gemm.backends.hopper.heuristics import cost_model_for
from anygemm.gemm.problem import K_BLOCK, Problem
from anygemm.runtime.kernels import KernelCall, Long, Matrices, Pointer
from anygemm.runtime.plan import Plan

MAX_TOKENS = 8  # One MMA's columns. With more, quantising in every CTA costs more than a kernel for it.

# From timings of 13 weights on an H200.
_SAVED_US = 1.3  # Against a kernel that quantises and a pipelined GEMM, where DRAM bounds both.
_SM_BYTES_PER_US = {(4, 16): 50e3, (8, 16): 33e3, (8, 32): 50e3}  # By tokens and rows.
_WARP_COUNTS = (16, 8, 4, 2)
_SM_REGISTERS = 1 << 16


@dataclasses.dataclass(frozen=True)
class StreamingSpec:
    """The kernel's compile-time argument."""

    tokens: int  # At most: 4 or 8.
    rows: int  # Of the weight, in a tile: 16, or 32 with 8 tokens.
    warps: int
    rows_share_scales: bool

    @property
    def blocks(self) -> int:
        """K blocks in a warp's step. With columns to spare, each token has two, which halves the quantising."""
        return MAX_TOKENS // self.tokens

    @property
    def registers(self) -> int:
        return 96 if self.rows == 16 else 128

    def is_one_wave(self, n: int, device: Device) -> bool:
        return ceil_div(n, self.rows) <= _SM_REGISTERS // (32 * self.warps * self.registers) * device.sms


def choose_spec(plan: Plan, tokens: View, weight: Operand) -> StreamingSpec | None:
    """None where the kernel cannot run or would lose. The order of its sums depends on the number of tokens."""
    forced, (n, k) = plan.settings.tiling, weight.shape
    if tokens.shape[0] > MAX_TOKENS or plan.settings.deterministic or not _is_streamable(tokens, weight):
        return None
    if forced is not None:
        return forced if isinstance(forced, StreamingSpec) and tokens.shape[0] <= forced.tokens else None
    # Higher tiles quantise less often. That pays for 8 tokens, if most SMs still get one.
    is_wide = 3 * n >= 64 * plan.device.sms
    for most_tokens, rows in ((4, 16), (8, 32)) if tokens.shape[0] <= 4 else ((8, 32 if is_wide else 16),):
        for warps in _WARP_COUNTS:
            spec = StreamingSpec(most_tokens, rows, warps, weight.block[0] >= rows)
            has_work = warps == _WARP_COUNTS[-1] or warps // 2 * spec.blocks * K_BLOCK < k
            if has_work and spec.is_one_wave(n, plan.device):
                return spec if _is_faster(spec, n, k, plan.device) else None
    return None


def plan_gemm(plan: Plan, problem: Problem) -> None:
    (m, n, k), tokens, weight, out, addend, bias, _, _ = problem
    assert isinstance(weight, Operand)
    spec, data, scales = choose_spec(plan, tokens.data, weight), weight.data.as_bytes(), weight.scales
    assert spec is not None
    arguments = {
        "tokens": Matrices.scattered(tokens.data),
        "weights": StreamedWeightArgs(
            Pointer(data, hinted=False),
            Long(data.strides[0]),
            Pointer(scales, hinted=False),
            *map(Long, scales.strides),
            *map(log2, weight.block),
        ),
        "out": Matrices.scattered(out),
        "addend": addend and Matrices.scattered(addend),
        "bias": bias and Matrices.scattered(bias),
        "m": m,
        "n": n,
        "k": k,
        "floor": Scheme((1, K_BLOCK)).floor,
    }
    call = KernelCall(
        "anygemm.gemm.backends.hopper.device.streaming:hopper_streaming_gemm",
        arguments,
        {"SPEC": spec},
        grid=plan.grid(ceil_div(n, spec.rows)),
        warps=spec.warps,
        starts_early=True,
        registers=spec.registers,
        shared_memory=4 * spec.warps * spec.tokens * spec.rows,
        summary=f"quantise and multiply, {spec.tokens}x{spec.rows} tiles, K split over {spec.warps} warps",
    )
    plan.launch(call)


def _is_streamable(tokens: View, weight: Operand) -> bool:
    """Whether the rows of both load in whole vectors, and each K block of the weight has one scale."""
    has_vectors = tokens.has_aligned_rows and weight.data.has_aligned_rows and tokens.shape[1] % ALIGNMENT == 0
    is_fp8 = weight.data.dtype == FP8 and weight.scales.dtype == torch.float32 and weight.block[1] >= K_BLOCK
    return has_vectors and is_fp8 and tokens.dtype in (torch.bfloat16, torch.float16)


def _is_faster(spec: StreamingSpec, n: int, k: int, device: Device) -> bool:
    """It splits K only within a CTA, so a narrow weight leaves all of its bytes to a few SMs."""
    sm_bytes = ceil_div(ceil_div(n, spec.rows), device.sms) * spec.rows * k
    memory_time = n * k / cost_model_for(device).memory.bytes_per_us
    return sm_bytes / _SM_BYTES_PER_US[spec.tokens, spec.rows] <= memory_time + _SAVED_US
