"""`store_latent` and `gather_latent`: their checks and plans."""

import torch

from anygemm.attention.caches import Cache, describe_records, record_width
from anygemm.attention.latent.backends import BACKENDS
from anygemm.attention.latent.scaling import choose_scaling
from anygemm.core.checks import check_dtype, check_flag, check_lengths, check_output
from anygemm.core.dtypes import FLOAT_DTYPES, INDEX_DTYPES
from anygemm.core.errors import bad_argument
from anygemm.core.views import View
from anygemm.runtime.operation import Operation
from anygemm.runtime.plan import Plan


def store_latent(
    latent: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    *,
    rope: torch.Tensor | None = None,
    power_of_two: bool = False,
) -> None:
    """Quantise each row to an FP8 record and write it into its slot, for `sparse_attention` or FlashMLA to read.

    A record keeps a row's last 64 columns in BF16, and the others in E4M3. The cache's last axis says how:

    - 656, for DeepSeek-V3.2 and GLM-5: 512 codes, an FP32 scale for every 128 of them, and the BF16 columns.
    - 584, for DeepSeek-V4: 448 codes and the BF16 columns. After all of those, the page holds 8 bytes for each slot: a
      UE8M0 scale for every 64 codes, and a zero.

    Args:
        latent: [tokens, 576] or [tokens, 512], in BF16, FP16 or FP32.
        cache: [pages, page size, 656 or 584] in uint8, with or without an axis of 1 before the last. A page is
            contiguous and starts on a multiple of 16 bytes. Pages may be any distance apart.
        slots: [tokens], int32 or int64: `page * page size + position in the page`. A token whose slot is not in the
            cache, such as -1, is skipped. A slot that is named twice gets an unspecified mixture of its tokens.
        rope: [tokens, 64]: the last columns, where `latent` holds only the others.
        power_of_two: Round FP32 scales up to powers of two of at least 1e-4, as vLLM 0.36 does. By default they are
            `largest magnitude / 448`, as in vLLM 0.26.
    """
    _store.into(cache, (latent, rope, slots), power_of_two)


def gather_latent(cache: torch.Tensor, slots: torch.Tensor, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """Decode the records in some slots to rows of BF16.

    Args:
        cache: As for `store_latent`.
        slots: [rows], int32 or int64. One that is not in the cache, such as -1, gives a row of zeros.
        out: [rows, 576] or [rows, 512] in BF16, with any strides.

    Returns:
        `out`, or a contiguous tensor.
    """
    return _gather.into(out, (cache, slots))


def _plan_store(plan: Plan, latent: View, rope: View | None, slots: View, cache: View, power_of_two: bool) -> tuple[()]:
    name = plan.operation
    records = describe_records(name, "cache", cache)
    check_output(name, "cache", cache, cache.shape, (torch.uint8,))
    _check_slots(name, slots)
    if rope is None:
        _check_rows(name, "latent", latent, slots, records.width, cache)
        latent, rope = _split_columns(latent, records)
    else:
        _check_rows(name, "latent", latent, slots, records.codes.items, cache)
        _check_rows(name, "rope", rope, slots, records.tail.items, cache)
    scaling = choose_scaling(records, check_flag(name, "power_of_two", power_of_two))
    backend = plan.choose(BACKENDS)
    if slots.numel and records.slots:
        backend.plan_store(plan, latent, rope, slots, records, scaling)
    return ()


def _plan_gather(plan: Plan, cache: View, slots: View, out: View | None) -> tuple[View, ...]:
    name = plan.operation
    records = describe_records(name, "cache", cache)
    _check_slots(name, slots)
    if out is not None:
        check_output(name, "out", out, (slots.numel, records.width), (torch.bfloat16,))
    rows = out or _gather_results(plan, cache, slots)[0]
    backend = plan.choose(BACKENDS)
    if slots.numel and records.slots:
        backend.plan_gather(plan, records, slots, rows)
    elif slots.numel:
        plan.compute("write zeros, as the cache has no slots", torch.Tensor.zero_, rows)
    return () if out else (rows,)


def _gather_results(plan: Plan, cache: View, slots: View, *_: object) -> tuple[View]:
    return (plan.allocate((slots.shape[0], record_width(cache.shape[-1])), torch.bfloat16),)


def _check_slots(operation: str, slots: View) -> None:
    check_dtype(operation, "slots", slots.dtype, INDEX_DTYPES)
    if slots.ndim != 1:
        raise bad_argument(operation, "slots", "have one axis", f"shape {list(slots.shape)}")
    check_lengths(operation, "slots", slots.shape)


def _check_rows(operation: str, name: str, rows: View, slots: View, columns: int, cache: View) -> None:
    check_dtype(operation, name, rows.dtype, FLOAT_DTYPES)
    if rows.shape != (slots.numel, columns):
        expected = f"have shape {[slots.numel, columns]}, a row for each slot, for records of {cache.shape[-1]} bytes"
        raise bad_argument(operation, name, expected, list(rows.shape))


def _split_columns(rows: View, cache: Cache) -> tuple[View, View]:
    """The columns that are quantised, and the tail."""
    columns = rows.transposed()
    head, tail = columns.rows(0, cache.codes.items), columns.rows(cache.codes.items, cache.tail.items)
    return head.transposed(), tail.transposed()


_store = Operation("store_latent", ("latent", "rope", "slots", "cache"), _plan_store, ("rope",), writes=("cache",))
_gather = Operation(
    "gather_latent", ("cache", "slots", "out"), _plan_gather, ("out",), writes=("out",), results=_gather_results
)
