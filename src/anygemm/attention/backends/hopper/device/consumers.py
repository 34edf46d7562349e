"""The scorer and its partner. A thread holds two heads, 8 apart, and its registers alternate between them in pairs.

The softmax subtracts a reference score, which follows the largest one only when that has grown by a factor of 256 in
probability. So the output is seldom rescaled, and the probabilities still fit FP16.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.attention.backends.hopper import records
from anygemm.attention.backends.hopper.device import mma
from anygemm.attention.backends.hopper.device.rows import locate_row
from anygemm.attention.backends.hopper.records import Schedule
from anygemm.primitives import lanes, memory, ptx, sm90, wgmma
from anygemm.primitives.matrices import address
from anygemm.primitives.mma import larger_magnitudes, pack, unpack
from anygemm.runtime.kernels import Matrices

_MINUS_INF = gl.constexpr(-math.inf)
_LN_2 = gl.constexpr(math.log(2))
_HEADROOM = gl.constexpr(8.0)  # In base 2.


@gluon.jit
def score_and_accumulate(
    schedule: Schedule,
    sinks: Matrices,
    out: gl.tensor,
    lse: gl.tensor,
    spoiled: gl.tensor,
    scale: gl.tensor,
    smem: gl.tensor,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = out.dtype.element_ty
    CHUNKS: gl.constexpr = SPEC.chunks
    zero, lowest, block = gl.to_tensor(0.0), gl.to_tensor(_MINUS_INF), gl.to_tensor(0)
    for tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        totals, references, sums, inverses = (zero,) * 128, (lowest, lowest), (zero, zero), (zero, zero)
        is_last = block < 0
        while not is_last:
            keys, header, is_last = _wait_for_keys(smem, block)
            chosen = _read_chosen(header, warp, SPEC)
            scores = mma.scores(smem + records.QUERIES, keys, CHUNKS, DTYPE)
            sm90.arrive(smem + records.QUERIES_EMPTY, is_last & (ptx.lane() == 0))
            if SPEC.group > 1 or chosen[0][0] & chosen[0][1] != -1:
                scores = _mask(scores, chosen)
            references, factors = _follow_largest(scores, references, scale)
            totals, sums = mma.rescale(totals, factors), (sums[0] * factors[0], sums[1] * factors[1])

            # Each MMA runs while the next one's exponentials are computed.
            shifts, words = (_finite(references[0]), _finite(references[1])), ()
            for step in gl.static_range(4):
                for pair in gl.static_range(4 * step, 4 * step + 4):
                    low = _exp2((scores[2 * pair] - shifts[pair % 2]) * scale)
                    high = _exp2((scores[2 * pair + 1] - shifts[pair % 2]) * scale)
                    sums = (sums[0], sums[1] + (low + high)) if pair % 2 else (sums[0] + (low + high), sums[1])
                    words += (pack(low, high, DTYPE),)
                totals = mma.add_values(totals, words[4 * step :], keys, step, DTYPE)
            if is_last:
                inverses = _finish_softmax(references, sums, scale, sinks, lse, tile, schedule, warp, SPEC)
            _hand_over(words, factors + inverses, smem, block, warp)
            totals = wgmma.finish(totals, 0)
            sm90.arrive(smem + records.KEYS_EMPTY + 8 * (block & 1), ptx.lane() == 0)
            block += 1
        _store(totals, inverses, out, spoiled, tile, schedule, warp, SPEC)


@gluon.jit
def accumulate(
    schedule: Schedule, out: gl.tensor, spoiled: gl.tensor, smem: gl.tensor, warp: gl.tensor, SPEC: gl.constexpr
) -> None:
    zero, block = gl.to_tensor(0.0), gl.to_tensor(0)
    for tile in range(gl.program_id(0), schedule.tiles, gl.num_programs(0)):
        totals, inverses, is_last = (zero,) * 128, (zero, zero), block < 0
        while not is_last:
            keys, _, is_last = _wait_for_keys(smem, block)
            own = _handoff(smem, warp)
            sm90.wait(smem + records.HANDOFF_FULL + 8 * warp, block & 1)
            factors = memory.load_two_floats(own + 4 * 512)
            inverses = memory.load_two_floats(own + 4 * 512 + 8)
            totals, words = mma.rescale(totals, factors), ()
            for step in gl.static_range(4):
                words += (memory.load_vector(own + step * 512),)
            for step in gl.static_range(4):
                totals = mma.add_values(totals, words[step], keys + 4 * records.CHUNK_BYTES, step, out.dtype.element_ty)
            totals = wgmma.finish(totals, 0)
            sm90.arrive(smem + records.KEYS_EMPTY + 8 * (block & 1), ptx.lane() == 0)
            sm90.arrive(smem + records.HANDOFF_EMPTY + 8 * warp, ptx.lane() == 0)
            block += 1
        _store(totals, inverses, out + records.VALUE_SIZE // 2, spoiled, tile, schedule, warp, SPEC)


@gluon.jit
def _wait_for_keys(smem: gl.tensor, block: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The addresses of the stage with the CTA's block of this number and of its header, and whether it ends a tile."""
    sm90.wait(smem + records.KEYS_FULL + 8 * (block & 1), block >> 1 & 1)
    sm90.fence_proxy_before_wgmma()  # Threads wrote the stage, not TMA.
    header = smem + records.HEADERS + (block & 1) * records.HEADER_BYTES
    keys = smem + records.KEYS + (block & 1) * records.TILE_BYTES
    return keys, header, memory.load_integer(header + records.IS_LAST) != 0


@gluon.jit
def _read_chosen(header: gl.tensor, warp: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """For each of the thread's heads, the two words that mark its token's keys."""
    first = memory.load_long(header + 8 * (warp * SPEC.group >> 2))
    second = memory.load_long(header + 8 * (2 * warp + 1)) if SPEC.group == 8 else first
    return (first.to(gl.int32), (first >> 32).to(gl.int32)), (second.to(gl.int32), (second >> 32).to(gl.int32))


@gluon.jit
def _mask(scores: gl.tuple, chosen: gl.tuple) -> gl.tuple:
    masked = ()
    for index in gl.static_range(32):
        word = chosen[index // 2 % 2][index // 16] >> 2 * (ptx.lane() & 3)
        masked += (gl.where(word & 1 << (index // 4 % 4 * 8 + index % 2) != 0, scores[index], _MINUS_INF),)
    return masked


@gluon.jit
def _follow_largest(scores: gl.tuple, references: gl.tuple, scale: gl.tensor) -> tuple[gl.tuple, gl.tuple]:
    """Each head's new reference, and the factor on what it has summed so far."""
    followed, factors = (), ()
    for head in gl.static_range(2):
        largest = _largest(scores, 2 * head, 32)
        largest = gl.maximum(largest, lanes.shuffle_xor(largest, 1))
        largest = gl.maximum(largest, lanes.shuffle_xor(largest, 2))
        growth = (largest - references[head]) * scale  # NaN while there has been no key.
        followed += (gl.where(growth > _HEADROOM, largest, references[head]),)
        factors += (gl.where(growth > _HEADROOM, _exp2(-growth), 1.0),)
    return followed, factors


@gluon.jit
def _largest(scores: gl.tuple, FIRST: gl.constexpr, SPAN: gl.constexpr) -> gl.tensor:
    """Of one head's scores in these registers, as a tree, since the tensor cores idle meanwhile."""
    if SPAN == 4:
        largest = gl.maximum(scores[FIRST], scores[FIRST + 1])
    else:
        largest = gl.maximum(_largest(scores, FIRST, SPAN // 2), _largest(scores, FIRST + SPAN // 2, SPAN // 2))
    return largest


@gluon.jit
def _hand_over(words: gl.tuple, factors: gl.tuple, smem: gl.tensor, block: gl.tensor, warp: gl.tensor) -> None:
    own, bits = _handoff(smem, warp), ()
    sm90.wait(smem + records.HANDOFF_EMPTY + 8 * warp, block & 1 ^ 1)
    for step in gl.static_range(4):
        memory.store_vector(own, step * 512, words[4 * step : 4 * step + 4])
        bits += (factors[step].to(gl.int32, bitcast=True),)
    memory.store_vector(own, 4 * 512, bits)
    ptx.sync_warp()
    sm90.arrive(smem + records.HANDOFF_FULL + 8 * warp, ptx.lane() == 0)


@gluon.jit
def _handoff(smem: gl.tensor, warp: gl.tensor) -> gl.tensor:
    return smem + records.HANDOFF + warp * records.HANDOFF_WARP_BYTES + 16 * ptx.lane()


@gluon.jit
def _finish_softmax(
    references: gl.tuple,
    sums: gl.tuple,
    scale: gl.tensor,
    sinks: Matrices,
    lse: gl.tensor,
    tile: gl.tensor,
    schedule: Schedule,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> gl.tuple:
    """Store the log-sum-exps, and give the factors on the output. A head with no keys gets -inf and 0."""
    inverses = ()
    for index in gl.static_range(2):
        head, row, exists = _locate_head(tile, schedule, warp, index, SPEC)
        total = sums[index] + lanes.shuffle_xor(sums[index], 1)
        total += lanes.shuffle_xor(total, 2)
        reference, divisor = references[index] * scale, total
        memory.store_global(lse + row, (reference + gl.log2(total)) * _LN_2, exists & (ptx.lane() & 3 == 0))
        if sinks is not None:
            divisor += _exp2(gl.load(address(sinks, 0, 0, gl.minimum(head, schedule.heads - 1))) / _LN_2 - reference)
        inverses += (gl.where(total == 0, 0.0, 1.0 / divisor),)
    return inverses


@gluon.jit
def _store(
    totals: gl.tuple,
    inverses: gl.tuple,
    out: gl.tensor,
    spoiled: gl.tensor,
    tile: gl.tensor,
    schedule: Schedule,
    warp: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Neighbouring lanes exchange a word, so that each stores four columns and a quad fills a sector."""
    DTYPE: gl.constexpr = out.dtype.element_ty
    is_odd = ptx.lane() & 1 != 0
    for index in gl.static_range(2):
        _, row, exists = _locate_head(tile, schedule, warp, index, SPEC)
        own = out + row * records.VALUE_SIZE + (2 * (ptx.lane() & 2) + 8 * (ptx.lane() & 1))
        if lanes.ballot(exists) != 0:
            largest = gl.to_tensor(0)
            for first in gl.static_range(2 * index, 128, 8):
                left = pack(totals[first] * inverses[index], totals[first + 1] * inverses[index], DTYPE)
                right = pack(totals[first + 4] * inverses[index], totals[first + 5] * inverses[index], DTYPE)
                other = lanes.shuffle(gl.where(is_odd, left, right), ptx.lane() ^ 1)
                words = gl.where(is_odd, other, left), gl.where(is_odd, right, other)
                memory.store_global_words(own + first // 8 * 16, words, exists)
                largest = larger_magnitudes(largest, larger_magnitudes(left, right, DTYPE), DTYPE)
            if SPEC.group > 1:
                low, high = unpack(largest, DTYPE)
                is_own_fault = inverses[index] != inverses[index]  # Its own query or keys have spoiled its scores.
                memory.store_global(spoiled, 1, exists & ((low != low) | (high != high)) & ~is_own_fault)


@gluon.jit
def _locate_head(
    tile: gl.tensor, schedule: Schedule, warp: gl.tensor, INDEX: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """One of the thread's two heads, its row of the result, and whether it exists."""
    token, head, exists = locate_row(schedule, tile, 16 * warp + (ptx.lane() >> 2) + 8 * INDEX, SPEC)
    token_split = token if SPEC.group > 1 else tile // schedule.head_tiles
    return head, token_split.to(gl.int64) * schedule.heads + head, exists


@gluon.jit
def _finite(reference: gl.tensor) -> gl.tensor:
    """What to subtract. With no key yet, subtracting -inf would give NaN."""
    return gl.where(reference == _MINUS_INF, 0.0, reference)


@gluon.jit
def _exp2(power: gl.tensor) -> gl.tensor:
    """Marked impure, or LLVM would compute all of a block's before its first MMA."""
    return gl.inline_asm_elementwise("ex2.approx.ftz.f32 $0, $1;", "=f,f", [power], gl.float32, is_pure=False, pack=1)
