"""Plain Triton kernels of sparse attention. Scores are in base 2, and every log-sum-exp in memory is natural."""

import math

import triton
import triton.language as tl

from anygemm.primitives.dependent_launch import wait_for_previous_grid
from anygemm.primitives.matrices import address
from anygemm.runtime.kernels import Matrices

_NO_SCORE = tl.constexpr(-math.inf)
_LN_2 = tl.constexpr(math.log(2))
_SCANNED = tl.constexpr(2048)  # Indices that a block looks at together.
_LINE, _LINES = tl.constexpr(64), tl.constexpr(16)  # Values in a cache line, and lines that cover any tile's row.
_WIDEST_PIECE = tl.constexpr(128)  # Of one load. A wider one gives each thread more slots to find the address of.
_SUMMED = tl.constexpr(32)  # Keys of one warpgroup with SPREAD. Each thread sums its own.


@triton.jit
def attend_to_slots(
    q: Matrices,
    latent: Matrices,
    indices: Matrices,
    out: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    k: tl.tensor,
    run: tl.tensor,
    splits: tl.tensor,
    value_tiles: tl.tensor,
    tiles: tl.tensor,
    width: tl.tensor,
    value_size: tl.tensor,
    SLOT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    FRONT: tl.constexpr,
    BACK: tl.constexpr,
    STREAMED: tl.constexpr,
    EARLY: tl.constexpr,
    TRIM: tl.constexpr,
    SPREAD: tl.constexpr,
    PREFETCH: tl.constexpr,
    WIDEN: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """A tile is some heads of one token over one run of its keys. `out` is [tokens, splits, heads, value size]."""
    PIECE: tl.constexpr = min(FRONT, _WIDEST_PIECE)
    PIECES: tl.constexpr = FRONT // PIECE
    wait_for_previous_grid(ARCH)
    if SLOT_STRIDE is not None:  # A gathered vector's address then takes one instruction, not six.
        latent = Matrices(latent.pointer, 0, SLOT_STRIDE, 1)
    head_tiles = tl.cdiv(heads, HEADS)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        # Neighbouring tiles read the same slots, and so find them in L2.
        head = tile % head_tiles * HEADS + tl.arange(0, HEADS)
        value_tile = tile // head_tiles % value_tiles if STREAMED else 0
        part = tile // head_tiles // value_tiles
        token, first = part // splits, part % splits * run
        end = first + tl.minimum(run, k - first)
        # Indices run a tile ahead by hand, or Triton would spend half of the stages on them.
        following = _load_slots(indices, token, first, end, KEYS)
        columns, totals, queries = (), (), ()
        for piece in tl.static_range(PIECES):
            columns += (value_tile * FRONT + piece * PIECE + tl.arange(0, PIECE),)
            totals += (tl.zeros((HEADS, PIECE), tl.float32),)
        if not STREAMED:
            if BACK:
                columns += (FRONT + tl.arange(0, BACK),)
            for piece in tl.static_range(len(columns)):
                queries += (_load_rows(q, token, head, head < heads, columns[piece], width, WIDEN),)
        if TRIM:
            end = _live_end(indices, token, first, end, slots)

        peak = tl.full((HEADS,), _NO_SCORE, tl.float32)
        weight_sums = tl.zeros((HEADS, KEYS // _SUMMED, 8) if SPREAD else (HEADS, KEYS), tl.float32)
        for start in tl.range(first, end, KEYS, num_stages=2 if EARLY else None):
            if PREFETCH:
                ahead = _load_slots(indices, token, start + KEYS, end, KEYS)
                _prefetch_rows(latent, ahead, _is_slot(ahead, slots), FRONT + BACK if width is None else width)
            slot, following = following, _load_slots(indices, token, start + KEYS, end, KEYS)
            is_live = _is_slot(slot, slots)
            values, keys = (), ()
            for piece in tl.static_range(len(columns)):
                values += (_load_rows(latent, 0, slot, is_live, columns[piece], width, WIDEN),)
                keys += (values[piece].T,)  # Inside the branch below, this would cost the back a third stage.
            scores = tl.zeros((HEADS, KEYS), tl.float32)
            if STREAMED:
                for column in range(0, width, BACK):
                    streamed = column + tl.arange(0, BACK)
                    part_of_q = _load_rows(q, token, head, head < heads, streamed, width, WIDEN)
                    scores = tl.dot(part_of_q, _load_rows(latent, 0, slot, is_live, streamed, width, WIDEN).T, scores)
            # Triton starts the next tile's loads after this one's products, unless those are behind a branch.
            if not EARLY or start < k:
                if EARLY:  # Read again, the mask skips shared memory and two barriers.
                    is_live = _is_slot(_load_slots(indices, token, start, end, KEYS), slots)
                for piece in tl.static_range(len(queries) - 1, -1, -1):
                    scores = _unchained(tl.dot(queries[piece], keys[piece], scores), k, SPREAD)
                scores = tl.where(is_live[None, :], scores * scale, _NO_SCORE)
                earlier, peak = peak, tl.maximum(peak, tl.max(scores, 1))
                decay, weights = tl.exp2(earlier - _shift(peak))[:, None], tl.exp2(scores - _shift(peak)[:, None])
                # Summing over all keys here would make the warps meet again.
                if SPREAD:
                    weight_sums = weight_sums * decay[:, :, None] + tl.sum(
                        weights.reshape(HEADS, KEYS // _SUMMED, _SUMMED // 8, 8), 2
                    )
                else:
                    weight_sums = weight_sums * decay + weights
                updated = ()
                for piece in tl.static_range(PIECES):
                    updated += (tl.dot(weights.to(values[piece].dtype), values[piece], totals[piece] * decay),)
                totals = updated

        weight = _divisor(tl.sum(tl.sum(weight_sums, 2) if SPREAD else weight_sums, 1))
        row = part.to(tl.int64) * heads + head
        tl.store(lse + row, (peak + tl.log2(weight)) * _LN_2, head < tl.where(value_tile == 0, heads, 0))
        for piece in tl.static_range(PIECES):
            exists = (head < heads)[:, None] & (columns[piece] < value_size)[None, :]
            place = out + row[:, None] * value_size + columns[piece][None, :]
            tl.store(place, totals[piece] * (1 / weight)[:, None], exists)


@triton.jit
def combine_splits(
    parts: tl.tensor,
    part_lse: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    heads: tl.tensor,
    splits: tl.tensor,
    across: tl.tensor,
    tiles: tl.tensor,
    value_size: tl.tensor,
    SPLITS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ARCH: tl.constexpr,
) -> None:
    """Average each head's partial results by their shares of the weight. A thread sums its own columns."""
    wait_for_previous_grid(ARCH)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, head = tile // across // heads, tile // across % heads
        row, first_part = token.to(tl.int64) * heads + head, token.to(tl.int64) * splits * heads + head
        column = tile % across * COLUMNS + tl.arange(0, COLUMNS)
        logs, values, peak = (), (), tl.full((), _NO_SCORE, tl.float32)
        for split in tl.static_range(SPLITS):
            part = first_part + split * heads
            logs += (tl.load(part_lse + part, splits > split, other=_NO_SCORE),)
            values += (
                tl.load(parts + part * value_size + column, column < tl.where(splits > split, value_size, 0), 0),
            )
        for split in tl.static_range(SPLITS):
            peak = tl.maximum(peak, logs[split])
        weight, total = tl.zeros((), tl.float32), tl.zeros((COLUMNS,), tl.float32)
        for split in tl.static_range(SPLITS):
            share = tl.exp(logs[split] - _shift(peak))
            weight, total = weight + share, total + values[split].to(tl.float32) * share
        weight = _divisor(weight)
        tl.store(out + row * value_size + column, total * (1 / weight), column < value_size)
        tl.store(lse + row, peak + tl.log(weight), tile % across == 0)


@triton.jit
def _load_slots(
    indices: Matrices, token: tl.tensor, start: tl.tensor, end: tl.tensor, COUNT: tl.constexpr
) -> tl.tensor:
    """As int32, with -1 past `end` and for an index that does not fit."""
    step = tl.arange(0, COUNT)
    place = address(indices, 0, token, start) + step.to(tl.int64) * indices.column_stride
    index = tl.load(place, step < end - start, other=-1)
    if index.dtype == tl.int64:
        index = tl.where(index >> 31 == 0, index, -1).to(tl.int32)
    return index


@triton.jit
def _is_slot(index: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """One comparison, as a negative index is a huge one without its sign."""
    return index.to(tl.uint32) < tl.cast(slots, tl.uint32)


@triton.jit
def _live_end(indices: Matrices, token: tl.tensor, first: tl.tensor, end: tl.tensor, slots: tl.tensor) -> tl.tensor:
    """One past the run's last key, so that the padding of a short row costs no products."""
    ends = tl.zeros((_SCANNED,), tl.int32)
    for start in range(first, end, _SCANNED):
        is_live = _is_slot(_load_slots(indices, token, start, end, _SCANNED), slots)
        ends = tl.where(is_live, start + tl.arange(1, _SCANNED + 1), ends)
    return tl.max(ends)


@triton.jit
def _load_rows(
    source: Matrices,
    batch: tl.tensor,
    row: tl.tensor,
    is_live: tl.tensor,
    column: tl.tensor,
    width: tl.tensor,
    WIDEN: tl.constexpr,
) -> tl.tensor:
    exists = is_live[:, None]
    if width is not None:
        exists &= (column < width)[None, :]
    rows = tl.load(address(source, batch, row[:, None], column[None, :]), exists, other=0)
    if WIDEN:
        rows = rows.to(tl.float32)
    return rows


@triton.jit
def _unchained(scores: tl.tensor, k: tl.tensor, SPREAD: tl.constexpr) -> tl.tensor:
    """The same values, from behind a branch that is never taken.

    Triton stacks all the warps of a product that feeds another along its rows, so two warpgroups would each compute
    the same 64. It does not look through a branch, and then gives each half of the columns.
    """
    if SPREAD:
        if k < 0:
            scores += 1.0
    return scores


@triton.jit
def _prefetch_rows(latent: Matrices, slot: tl.tensor, is_live: tl.tensor, width: tl.tensor) -> None:
    """Start rows on their way to L2, as Triton loads the next tile only after this one's products."""
    column = tl.arange(0, _LINES)[None, :] * _LINE
    wanted = is_live[:, None] & (column < width)
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        [address(latent, 0, slot[:, None], column).to(tl.int64), wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _shift(peak: tl.tensor) -> tl.tensor:
    """What to subtract from scores. With no key yet, the peak itself would give NaN."""
    return tl.where(peak == _NO_SCORE, 0.0, peak)


@triton.jit
def _divisor(weight: tl.tensor) -> tl.tensor:
    return tl.where(weight == 0, 1.0, weight)
