"""The main loop of the two consumer warpgroups. Every value here is one thread's.

They run in ping-pong: one sums the heads of its scores while the other's MMA runs. Even so, the times of the MMAs and
of the FP32 sums add up rather than overlap, and a third warpgroup gains nothing.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.indexer.backends.hopper import records
from anygemm.indexer.backends.hopper.device.epilogue import OutputRow, output_rows, store_logit, sum_query_pair
from anygemm.primitives import lanes, memory, ptx, sm90, wgmma
from anygemm.runtime.kernels import Matrices


@gluon.jit
def consume(out: Matrices, smem: gl.tensor, warp: gl.tensor, COMPRESSED: gl.constexpr, TILE: gl.constexpr) -> None:
    MMA_N: gl.constexpr = TILE.mma_n
    MMAS: gl.constexpr = TILE.mmas_per_stage
    BLOCK_KEYS: gl.constexpr = TILE.block_keys
    lane, warpgroup, zero = ptx.lane(), warp >> 2, gl.to_tensor(0)
    # Within a stage: the warpgroup's first query and first key, and the key whose logits this thread stores.
    first_query = warpgroup * TILE.warpgroup_queries if TILE.shares_keys else zero
    warpgroup_key = zero if TILE.shares_keys else warpgroup * (64 * MMAS)
    thread_key = warpgroup_key + (warp & 3) * 16 + (lane >> 2) + (lane & 1) * 8
    scores = (gl.to_tensor(0.0),) * (MMA_N // 2)
    key_stage, key_phase, query_stage, query_phase = zero, zero, zero, zero
    if warpgroup == 1:
        sm90.ping_pong_signal(0)
    end_key = _wait_for_work(smem, query_stage, query_phase, TILE)
    while end_key > 0:
        header = smem + records.HEADERS + query_stage * TILE.header_bytes
        rows, weights = output_rows(out, header, first_query, COMPRESSED, TILE), ()
        for column in gl.static_range(0, MMA_N, 8):  # The weights stay in registers for the whole work tile.
            thread_weights = header + TILE.header_weights + 4 * (first_query * TILE.heads + (lane & 3) * 2)
            weights += memory.load_two_floats(thread_weights + 4 * column)
        queries = smem + TILE.queries_offset + query_stage * TILE.query_stage_bytes
        queries += first_query * (TILE.heads * records.ROW_BYTES)
        for key in range(lanes.shuffle(memory.load_integer(header + records.FIRST_KEY), 0), end_key, BLOCK_KEYS):
            sm90.wait(smem + records.KEY_FULL + 8 * key_stage, key_phase)
            for mma in gl.static_range(MMAS):
                keys = smem + TILE.keys_offset + (key_stage * BLOCK_KEYS + warpgroup_key + 64 * mma) * records.ROW_BYTES
                scores = _issue_mma(keys, queries, scores, warpgroup, TILE)
                scale = memory.load_float(
                    smem + TILE.scales_offset + 4 * (key_stage * BLOCK_KEYS + thread_key + 64 * mma)
                )
                scores = wgmma.finish(scores, 0)
                if mma == MMAS - 1:
                    sm90.arrive(smem + records.KEY_EMPTY + 8 * key_stage, lane == 0)
                for pair in gl.static_range(len(rows)):
                    logit = sum_query_pair(scores, weights, 2 * pair, TILE) * scale
                    store_logit(out, OutputRow(*rows[pair]), key + thread_key + 64 * mma, logit)
            key_stage, key_phase = sm90.advance(key_stage, key_phase, TILE.key_stages)
        sm90.arrive(smem + records.QUERY_EMPTY + 8 * query_stage, lane == 0)
        query_stage, query_phase = sm90.advance(query_stage, query_phase, TILE.query_stages)
        end_key = _wait_for_work(smem, query_stage, query_phase, TILE)
    if warpgroup == 0:
        sm90.ping_pong_wait(0)  # Consume the other warpgroup's last signal, to leave the named barrier balanced.


@gluon.jit
def _wait_for_work(smem: gl.tensor, stage: gl.tensor, phase: gl.tensor, TILE: gl.constexpr) -> gl.tensor:
    """The next work tile's end key, or 0 if there is none. The shuffle tells ptxas that the value is warp-uniform."""
    sm90.wait(smem + records.QUERY_FULL + 8 * stage, phase)
    return lanes.shuffle(memory.load_integer(smem + records.HEADERS + stage * TILE.header_bytes + records.END_KEY), 0)


@gluon.jit
def _issue_mma(
    keys: gl.tensor, queries: gl.tensor, scores: gl.tuple, warpgroup: gl.tensor, TILE: gl.constexpr
) -> gl.tuple:
    sm90.ping_pong_wait(warpgroup)
    pending = wgmma.start(wgmma.descriptor(keys), wgmma.descriptor(queries), scores, TILE.head_size)
    sm90.ping_pong_signal(1 - warpgroup)
    return pending
