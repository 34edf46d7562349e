"""Choose the portable kernel's tile: a pure function of the problem and the device."""

from anygemm.core.device import Device
from anygemm.core.integers import next_power_of_two
from anygemm.indexer.backends.portable.records import LogitsTile
from anygemm.indexer.formats import PER_KEY_FP8
from anygemm.indexer.problem import Problem

_MAX_HEADS = 128
_MAX_BLOCK_K = 128


def choose_tile(problem: Problem, device: Device) -> LogitsTile:
    """It depends on neither a prefill's rows nor a batch's requests, so a new batch size compiles nothing."""
    heads, head_size = problem.heads, problem.keys.head_size
    fits = heads <= _MAX_HEADS and head_size <= _MAX_BLOCK_K
    heads = min(max(next_power_of_two(heads), 16), _MAX_HEADS)
    block_k = min(max(next_power_of_two(head_size), 32), _MAX_BLOCK_K)
    wanted = _MAX_HEADS if problem.keys.page_table is None else next_power_of_two(problem.queries_per_request)
    queries = min(_MAX_HEADS // heads, wanted)
    # The other formats are decoded to BF16, which takes twice the shared memory.
    if device.kind != "nvidia" or not fits or problem.keys.format != PER_KEY_FP8:
        return LogitsTile(64, queries, heads, block_k, stages=2)
    if device.capability in (90, 100):  # Warpgroup MMA reads both operands from shared memory, so a wide N pays.
        return LogitsTile(128 if queries * heads <= 64 else 64, queries, heads, block_k, ctas_per_sm=3)
    # With mma.sync, each warp decodes 32 keys once, and multiplies them by 64 columns of heads at a time.
    has_large_smem = device.shared_memory > 1 << 17
    queries = min((4 if has_large_smem else 2) * 64 // heads, wanted, 8)
    dots = min(max(queries * heads // 64, 1), queries)
    if queries * heads <= (128 if has_large_smem else 64):
        return LogitsTile(64, queries, heads, block_k, warps=2, ctas_per_sm=4, dots=dots)
    return LogitsTile(128, queries, heads, block_k, dots=dots)
