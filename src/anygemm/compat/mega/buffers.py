"""Mega MoE's buffers: the rows that a client fills before each call, and the group of ranks that they go to."""

import itertools
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anygemm.compat.mega.options import ACTIVATIONS, BF16_MMA_TYPE, MMA_TYPES, check_choice
from anygemm.compat.mega.transforms import BLOCK
from anygemm.core.checks import check_count
from anygemm.core.dtypes import FP8, PACKED_UE8M0
from anygemm.core.errors import bad_argument
from anygemm.core.integers import align
from anygemm.experts.parallel.group import ExpertGroup
from anygemm.experts.parallel.rendezvous import choose_device
from anygemm.runtime.backends import describe_device

TOKEN_ALIGNMENT = 384

BLOCK_M = 128  # It divides the capacity, so `shared_l1_acts_sf` needs no more rows than that.
_PART_ALIGNMENT = 256


class Part(NamedTuple):
    """One of a buffer's matrices, which has a row for each token."""

    columns: int
    dtype: torch.dtype

    def size(self, rows: int) -> int:
        return rows * self.columns * self.dtype.itemsize

    def view(self, buffer: torch.Tensor, start: int, rows: int) -> torch.Tensor:
        """The view gets a storage object of its own, as `torch.compile` cannot write views of one in several dtypes."""
        storage = buffer.untyped_storage()[start : start + self.size(rows)]
        return buffer.new_empty(0, dtype=self.dtype).set_(storage, 0, (rows, self.columns), (self.columns, 1))


class SymmBuffer:
    """All ranks of `group` build it together, on the current GPU or else the CPU. It serves every layer of its sizes.

    Before each call a rank fills the first rows of `x`, `x_sf`, `topk_idx` and `topk_weights`. On Blackwell `x_sf` has
    four exponents for each 128 values, and each call requantises the tokens to one of them. Other ranks never read this
    memory, so `handle.buffer_ptrs` has zeros in their places.

    Args:
        num_max_tokens_per_rank: It is rounded up to a multiple of 384.
        hidden: A multiple of 128, as is `intermediate_hidden`.
        mma_type: "fp8xfp4" or "fp8xfp8", which are alike here, or "bf16xbf16".
        base: A buffer of the same group whose memory to use. Then only one of them holds tokens at a time.
    """

    x: Any
    x_sf: Any  # An FP32 scale for each 128 values, or on Blackwell an int32 of four exponents. None with BF16 tokens.
    topk_idx: Any  # int64 global ids, where -1 is no expert.
    topk_weights: Any
    shared_l1_acts: Any  # `x`, if there are shared experts.
    shared_l1_acts_sf: Any  # Clients write x's scales here in another order. Nothing reads them.
    # DeepGEMM's scratch memory. Here each call allocates its own.
    l1_acts = l1_acts_sf = l2_acts = l2_acts_sf = shared_l2_acts = shared_l2_acts_sf = None

    def __init__(
        self,
        group: "dist.ProcessGroup",
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        num_shared_experts: int = 0,
        mma_type: str = "fp8xfp4",
        activation: str = "swiglu",
        base: "SymmBuffer | None" = None,
    ) -> None:
        name, scale_dtype = type(self).__name__, self._scale_dtype(choose_device(None))
        sizes = num_topk, hidden, intermediate_hidden
        rows, parts = describe_parts(
            name, num_max_tokens_per_rank, *sizes, mma_type, activation, num_shared_experts, scale_dtype
        )
        self.mma_type, self.activation = mma_type, activation
        self._build(group, num_experts, rows, *sizes, num_shared_experts, parts, base)
        self.shared_l1_acts = self.x if num_shared_experts else None

    def _build(
        self,
        group: "dist.ProcessGroup",
        num_experts: int,
        rows: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        num_shared_experts: int,
        parts: dict[str, Part],
        base: "SymmBuffer | None",
    ) -> None:
        name, device = type(self).__name__, choose_device(None)
        *starts, size = part_offsets(rows, parts)
        if base is not None:
            _check_base(name, base, group, device, size)
        self.group: Any = group
        self.num_experts, self.num_max_tokens_per_rank = check_count(name, "num_experts", num_experts, least=1), rows
        self.num_topk, self.hidden = int(num_topk), int(hidden)
        self.intermediate_hidden, self.num_shared_experts = int(intermediate_hidden), int(num_shared_experts)
        self._expert_group: Any = self._make_expert_group(base)
        with torch.inference_mode(False):  # Clients write it in either mode.
            self.buffer: Any = torch.zeros(size, dtype=torch.int8, device=device) if base is None else base.buffer
            self.x_sf = self.shared_l1_acts = self.shared_l1_acts_sf = None
            for (attribute, part), start in zip(parts.items(), starts, strict=True):
                setattr(self, attribute, part.view(self.buffer, start, rows))
            if self.shared_l1_acts_sf is not None:
                self.shared_l1_acts_sf = self.shared_l1_acts_sf.view(-1, rows).T
            if base is None:
                self.topk_idx.fill_(-1)
            # The shared experts are one wide expert, which every token chooses.
            self._shared_routing = [
                torch.full((rows, 1), value, dtype=dtype, device=device)
                for value, dtype in ((0, torch.int32), (1, torch.float32))
            ]
        # Other ranks never read this buffer, so their addresses are 0.
        addresses = [
            self.buffer.data_ptr() * (rank == self._expert_group.rank) for rank in range(self._expert_group.ranks)
        ]
        self.handle: Any = SimpleNamespace(buffer_ptrs=addresses)

    def destroy(self) -> None:
        """Free the memory, unless another buffer shares it. No graph that used it may be replayed afterwards."""
        self.group = self.handle = self.buffer = self._expert_group = None
        self.x = self.x_sf = self.topk_idx = self.topk_weights = self.shared_l1_acts = self.shared_l1_acts_sf = None

    @staticmethod
    def _scale_dtype(device: torch.device) -> torch.dtype:
        """Clients write packed exponents on Blackwell, and FP32 scales elsewhere."""
        facts = describe_device(device)
        return PACKED_UE8M0 if facts.kind == "nvidia" and facts.capability // 10 == 10 else torch.float32

    def _make_expert_group(self, base: "SymmBuffer | None") -> ExpertGroup:
        if base is not None and base._group_settings() == self._group_settings():
            shared: ExpertGroup = base._expert_group
            return shared
        is_bf16, sizes = self._group_settings()
        return ExpertGroup(self.group, **sizes, token_dtype=torch.bfloat16 if is_bf16 else FP8)

    def _group_settings(self) -> tuple[bool, dict[str, Any]]:
        sizes = {"num_experts": self.num_experts, "top_k": self.num_topk, "hidden": self.hidden}
        return self.mma_type == BF16_MMA_TYPE, {**sizes, "capacity": self.num_max_tokens_per_rank}


class SM90SymmBuffer(SymmBuffer):
    """SGLang's name for a buffer of FP8 tokens with FP32 scales."""

    def __init__(
        self,
        group: "dist.ProcessGroup",
        num_experts: int,
        num_max_tokens_per_rank: int,
        num_topk: int,
        hidden: int,
        intermediate_hidden: int,
        use_fp8_dispatch: bool = True,
        activation: str = "swiglu",
    ) -> None:
        check_choice(type(self).__name__, "use_fp8_dispatch", use_fp8_dispatch, (True,))
        sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
        super().__init__(group, *sizes, mma_type="fp8xfp8", activation=activation)

    @staticmethod
    def _scale_dtype(device: torch.device) -> torch.dtype:
        return torch.float32


get_symm_buffer_for_sm90_mega_moe = SM90SymmBuffer


def get_symm_buffer_for_mega_moe(
    group: "dist.ProcessGroup",
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    num_shared_experts: int = 0,
    use_fp8_dispatch: bool | None = None,
    mma_type: str = "fp8xfp4",
    activation: str = "swiglu",
) -> SymmBuffer:
    """A `SymmBuffer`. `use_fp8_dispatch`, if given, must agree with `mma_type`."""
    name = f"use_fp8_dispatch, with mma_type {mma_type!r},"
    check_choice("get_symm_buffer_for_mega_moe", name, use_fp8_dispatch, (None, mma_type != BF16_MMA_TYPE))
    sizes = num_experts, num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden
    return SymmBuffer(group, *sizes, num_shared_experts, mma_type, activation)


def get_block_m_for_mega_moe(
    num_ranks: int,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_tokens: int,
    num_topk: int,
    mma_type: str = "fp8xfp4",
    global_num_tokens: int | None = None,
) -> int:
    """Always 128. Clients lay out `shared_l1_acts_sf` by it."""
    check_choice("get_block_m_for_mega_moe", "mma_type", mma_type, MMA_TYPES)
    return BLOCK_M


def get_token_alignment_for_mega_moe() -> int:
    """A buffer's capacity is a multiple of this."""
    return TOKEN_ALIGNMENT


def get_symm_buffer_size_for_mega_moe(
    num_ranks: int,
    num_experts: int,
    num_max_tokens_per_rank: int,
    num_topk: int,
    hidden: int,
    intermediate_hidden: int,
    mma_type: str = "fp8xfp4",
    activation: str = "swiglu",
    num_shared_experts: int = 0,
) -> tuple[int, None]:
    """The bytes of a `SymmBuffer`'s `buffer`, by which clients find the one that can be the others' `base`."""
    sizes = num_max_tokens_per_rank, num_topk, hidden, intermediate_hidden, mma_type, activation, num_shared_experts
    return part_offsets(*describe_parts("get_symm_buffer_size_for_mega_moe", *sizes, torch.float32))[-1], None


def describe_parts(
    operation: str,
    tokens: int,
    top_k: int,
    hidden: int,
    intermediate: int,
    mma_type: str,
    activation: str,
    shared_experts: int,
    scale_dtype: torch.dtype,
) -> tuple[int, dict[str, Part]]:
    """The number of rows in a buffer, and its matrices by attribute name."""
    check_choice(operation, "mma_type", mma_type, MMA_TYPES)
    check_choice(operation, "activation", activation, ACTIVATIONS)
    tokens = check_count(operation, "num_max_tokens_per_rank", tokens, least=1)
    top_k, hidden = check_count(operation, "num_topk", top_k, least=1), check_count(operation, "hidden", hidden)
    for name, width in (("hidden", hidden), ("intermediate_hidden", intermediate)):
        if check_count(operation, name, width) % BLOCK or width == 0:
            raise bad_argument(operation, name, f"be a positive multiple of {BLOCK}", width)
    is_fp8, scales = mma_type != BF16_MMA_TYPE, Part(hidden // BLOCK, scale_dtype)
    parts = {
        "x": Part(hidden, FP8 if is_fp8 else torch.bfloat16),
        "topk_idx": Part(top_k, torch.int64),
        "topk_weights": Part(top_k, torch.float32),
    }
    if is_fp8:
        parts["x_sf"] = scales
    if check_count(operation, "num_shared_experts", shared_experts) and is_fp8:
        parts["shared_l1_acts_sf"] = scales
    return align(tokens, TOKEN_ALIGNMENT), parts


def part_offsets(rows: int, parts: dict[str, Part]) -> list[int]:
    """Each part's offset in bytes, and then the total size."""
    return [0, *itertools.accumulate(align(part.size(rows), _PART_ALIGNMENT) for part in parts.values())]


def _check_base(operation: str, base: object, group: object, device: torch.device, size: int) -> None:
    if not isinstance(base, SymmBuffer) or base.buffer is None:
        actual = "a destroyed one" if isinstance(base, SymmBuffer) else type(base).__name__
        raise bad_argument(operation, "base", "be None or a SymmBuffer", actual)
    if base.group is not group or base.buffer.device != device:
        raise bad_argument(operation, "base", "belong to the same group and device", "a buffer of another")
    if base.buffer.nbytes < size:
        raise bad_argument(operation, "base", f"have at least {size} bytes", base.buffer.nbytes)
