"""The indexer's logits under DeepGEMM's names, in the calling conventions of upstream, vLLM and SGLang."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from anygemm.compat.checks import check_tensor
from anygemm.compat.settings import get_num_sms
from anygemm.core.checks import check_count, check_dtype, check_flag, is_number
from anygemm.core.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from anygemm.core.errors import ArgumentError, bad_argument
from anygemm.core.formats import Pair, split_pair
from anygemm.core.views import View
from anygemm.indexer.checks import (
    Q_SCALES,
    QueryArgument,
    check_length,
    describe_paged,
    describe_prefill,
    split_queries,
)
from anygemm.indexer.planning import allocate_logits, plan_logits
from anygemm.indexer.problem import Logits, Problem
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan

_PREFILL_TENSORS = (
    "q",
    Q_SCALES,
    "the data of kv",
    "the scales of kv",
    "weights",
    "cu_seq_len_k_start",
    "cu_seq_len_k_end",
)
_PAGED_TENSORS = ("q", Q_SCALES, "kv_cache", "weights", "context_lens", "block_table")
_DEEPGEMM_NAMES = {
    "of keys": "of kv",
    "starts": "cu_seq_len_k_start",
    "ends": "cu_seq_len_k_end",
    "cache": "kv_cache",
    "lengths": "context_lens",
    "page_table": "block_table",
}


def fp8_mqa_logits(
    q: QueryArgument,
    kv: Pair,
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """`anygemm.indexer_logits` in FP32.

    `q` is FP8 [M, heads, head size], bare or as `(values, None)`, and `kv` is a pair of FP8 keys [N, head size] and
    FP32 scales [N]. Or both are pairs of FP4 or FP8 values with an int32 of MX scales for each head and key.

    Args:
        clean_logits: Write -inf outside each row's range. Otherwise those columns are unspecified.
        max_seqlen_k: Unless 0, the result has this many columns, and each row's range starts in column 0.
    """
    rows = weights, cu_seq_len_k_start, cu_seq_len_k_end
    return _prefill(_fp8_prefill, q, kv, rows, max_seqlen_k, clean_logits, torch.float32)


def fp8_fp4_mqa_logits(
    q: QueryArgument,
    kv: Pair,
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    *rest: object,
    clean_logits: bool | None = None,
    max_seqlen_k: int | None = None,
    logits_dtype: torch.dtype | None = None,
    schedule_meta: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_mqa_logits` with a choice of dtype. The forks order the options differently, so `rest` binds by type.

    Args:
        rest: A bool is `clean_logits`, an integer `max_seqlen_k`, a dtype `logits_dtype` and a tensor `schedule_meta`.
            None is skipped. A tensor of no dimensions, such as `lengths.max()`, is refused.
        clean_logits: By default, true where `max_seqlen_k` is 0 or unset.
        logits_dtype: By default BF16 for BF16 weights, else FP32.
        schedule_meta: Has no effect.
    """
    if rest:
        options = {
            "clean_logits": clean_logits,
            "max_seqlen_k": max_seqlen_k,
            "logits_dtype": logits_dtype,
            "schedule_meta": schedule_meta,
        }
        clean_logits, max_seqlen_k, logits_dtype, _ = _bind(_mixed_prefill.name, rest, options, "schedule_meta")
    rows = weights, cu_seq_len_k_start, cu_seq_len_k_end
    return _prefill(_mixed_prefill, q, kv, rows, max_seqlen_k, clean_logits, logits_dtype)


def fp8_paged_mqa_logits(
    q: QueryArgument,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`anygemm.paged_indexer_logits` in FP32, with `max_context_len` columns.

    Args:
        context_lens: [requests, queries]. Or [requests], where each earlier query scores one key less.
        schedule_meta: Has no effect: the kernel schedules its work from `context_lens`.
        max_context_len: The result's columns. Those past a length cost no time unless they are cleaned.
        clean_logits: Write -inf past each length.
        indices: Has no effect: it only helps DeepGEMM to schedule its work.
    """
    tensors = kv_cache, weights, context_lens, block_table
    return _paged(_fp8_paged, q, tensors, schedule_meta, max_context_len, clean_logits, torch.float32)


def fp8_fp4_paged_mqa_logits(
    q: QueryArgument,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor | None,
    max_context_len: int,
    *rest: object,
    clean_logits: bool | None = None,
    logits_dtype: torch.dtype | None = None,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`fp8_paged_mqa_logits` with a choice of dtype. `rest` binds by type, as in `fp8_fp4_mqa_logits`."""
    if rest:
        options = {"clean_logits": clean_logits, "logits_dtype": logits_dtype, "indices": indices}
        clean_logits, logits_dtype, _ = _bind(_mixed_paged.name, rest, options, "indices")
    tensors = kv_cache, weights, context_lens, block_table
    return _paged(_mixed_paged, q, tensors, schedule_meta, max_context_len, clean_logits, logits_dtype)


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """Zeros in int32 [num_sms + 1, 2], the shape that engines keep for a schedule. No kernel of ours reads it."""
    name = "get_paged_mqa_logits_metadata"
    check_tensor(name, "context_lens", context_lens, INDEX_DTYPES)
    return _blank_schedule(check_count(name, "num_sms", num_sms), context_lens.device)


def get_mqa_logits_metadata(
    cu_seq_len_k_start: torch.Tensor, cu_seq_len_k_end: torch.Tensor, num_kv_tokens: int, num_heads: int
) -> torch.Tensor:
    """Like `get_paged_mqa_logits_metadata`, for `get_num_sms()` SMs."""
    check_tensor("get_mqa_logits_metadata", "cu_seq_len_k_start", cu_seq_len_k_start, INDEX_DTYPES)
    return _blank_schedule(get_num_sms(), cu_seq_len_k_start.device)


def _blank_schedule(sms: int, device: torch.device) -> torch.Tensor:
    return torch.zeros(sms + 1, 2, dtype=torch.int32, device=device)


def _prefill(
    operation: Operation,
    q: QueryArgument,
    kv: Pair,
    rows: Sequence[torch.Tensor],
    max_seqlen_k: int | None,
    clean_logits: bool | None,
    logits_dtype: torch.dtype | None,
) -> torch.Tensor:
    data, scales = split_pair(operation.name, "kv", kv)
    tensors = *split_queries(operation.name, q), data, scales, *rows
    (logits,) = operation(tensors, max_seqlen_k, clean_logits, logits_dtype)
    return logits[:, : int(max_seqlen_k or data.shape[0])]


def _paged(
    operation: Operation,
    q: QueryArgument,
    tensors: Sequence[torch.Tensor],
    schedule_meta: object,
    max_context_len: int,
    clean_logits: bool | None,
    logits_dtype: torch.dtype | None,
) -> torch.Tensor:
    # This catches a caller who leaves it out, whose later arguments would all shift by one.
    if not (schedule_meta is None or isinstance(schedule_meta, torch.Tensor)):
        raise bad_argument(operation.name, "schedule_meta", "be a tensor or None", type(schedule_meta).__name__)
    (logits,) = operation((*split_queries(operation.name, q), *tensors), max_context_len, clean_logits, logits_dtype)
    return logits[:, : int(max_context_len)]


def _bind(operation: str, rest: Sequence[object], options: dict[str, Any], tensor_option: str) -> list[Any]:
    """Assign each positional argument in `rest` to the option of its type, and return the options' values."""
    for value in rest:
        if value is None:
            continue
        if type(value).__name__ in ("bool", "bool_"):  # NumPy's too, which would pass for a number.
            name = "clean_logits"
        elif isinstance(value, torch.dtype):
            name = "logits_dtype"
        elif isinstance(value, torch.Tensor):
            # A scalar such as lengths.max() is meant as a length. It must be refused, not taken for an unused option.
            name = tensor_option if value.ndim else "max_seqlen_k"
        else:
            name = "max_seqlen_k" if is_number(value) else ""
        if name not in options:
            expected = f"have the type of {' or '.join(options)}"
            raise bad_argument(operation, "each optional positional argument", expected, repr(value))
        if options[name] is not None:
            raise bad_argument(operation, name, "be given once", f"a second {type(value).__name__}")
        options[name] = value
    return list(options.values())


@contextlib.contextmanager
def _with_deepgemm_names() -> Iterator[None]:
    """Rewrite the errors of the native checks to use DeepGEMM's names for the arguments."""
    try:
        yield
    except ArgumentError as error:
        message = re.sub(rf"\b({'|'.join(_DEEPGEMM_NAMES)})\b", lambda found: _DEEPGEMM_NAMES[found[0]], str(error))
        raise ArgumentError(message) from None


def _plan_prefill(
    plan: Plan,
    q: View,
    q_scales: View | None,
    data: View,
    scales: View,
    weights: View,
    starts: View,
    ends: View,
    max_seqlen_k: int | None,
    clean_logits: bool | None,
    logits_dtype: torch.dtype | None,
) -> tuple[View]:
    name = plan.operation
    width = 0 if max_seqlen_k is None else check_length(name, "max_seqlen_k", max_seqlen_k)
    with _with_deepgemm_names():
        problem = describe_prefill(plan, q, q_scales, data, scales, weights, starts, ends, width or None)
    fill = width == 0 if clean_logits is None else clean_logits
    return _plan_result(plan, problem, width or data.shape[0], width > 0, fill, logits_dtype)


def _plan_paged(
    plan: Plan,
    q: View,
    q_scales: View | None,
    cache: View,
    weights: View,
    lengths: View,
    page_table: View,
    max_context_len: int,
    clean_logits: bool | None,
    logits_dtype: torch.dtype | None,
) -> tuple[View]:
    columns = check_length(plan.operation, "max_context_len", max_context_len)
    with _with_deepgemm_names():
        problem = describe_paged(plan, q, q_scales, cache, weights, lengths, page_table, columns)
    return _plan_result(plan, problem, columns, False, False if clean_logits is None else clean_logits, logits_dtype)


def _plan_result(
    plan: Plan, problem: Problem, columns: int, compressed: bool, fill: bool, dtype: torch.dtype | None
) -> tuple[View]:
    dtype = _logits_dtype(problem.weights, dtype)
    check_dtype(plan.operation, "the result (logits_dtype)", dtype, FLOAT_DTYPES)
    rows, fill = problem.rows, check_flag(plan.operation, "clean_logits", fill)
    padded = allocate_logits(plan, rows, columns, dtype)
    plan_logits(plan, problem, Logits(padded._replace(shape=(rows, columns)), compressed, fill))
    return (padded,)


def _logits_dtype(weights: View, dtype: torch.dtype | None) -> torch.dtype:
    default = torch.bfloat16 if weights.dtype == torch.bfloat16 else torch.float32
    return default if dtype is None else dtype


def _prefill_results(
    plan: Plan, q: View, _q_scales: View | None, data: View, _scales: View, weights: View, *rest: Any
) -> tuple[View]:
    *_, max_seqlen_k, _clean_logits, dtype = rest
    return (allocate_logits(plan, q.shape[0], max_seqlen_k or data.shape[0], _logits_dtype(weights, dtype)),)


def _paged_results(plan: Plan, q: View, _q_scales: View | None, _cache: View, weights: View, *rest: Any) -> tuple[View]:
    *_, max_context_len, _clean_logits, dtype = rest
    return (allocate_logits(plan, q.shape[0] * q.shape[1], max_context_len, _logits_dtype(weights, dtype)),)


fp8_fp4_mqa_logits_legacy = fp8_fp4_mqa_logits
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata

_fp8_prefill = Operation("fp8_mqa_logits", _PREFILL_TENSORS, _plan_prefill, (Q_SCALES,), results=_prefill_results)
_mixed_prefill = Operation("fp8_fp4_mqa_logits", _PREFILL_TENSORS, _plan_prefill, (Q_SCALES,), results=_prefill_results)
_define_paged = functools.partial(
    Operation, tensor_names=_PAGED_TENSORS, planner=_plan_paged, optional=(Q_SCALES,), results=_paged_results
)
_fp8_paged = _define_paged("fp8_paged_mqa_logits")
_mixed_paged = _define_paged("fp8_fp4_paged_mqa_logits")
