"""What the Hopper back end refuses, and how it turns a problem into a launch."""

from anygemm.core.views import View
from anygemm.indexer.backend import LogitsBackend
from anygemm.indexer.backends.hopper import records
from anygemm.indexer.backends.hopper.records import KeySource, LogitsTile, QuerySource
from anygemm.indexer.backends.hopper.tiles import choose_tile
from anygemm.indexer.formats import PER_KEY_FP8
from anygemm.indexer.problem import Logits, Problem
from anygemm.indexer.records import Fill, PageTable, schedule_work
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer, TensorMap, cache_policy, narrowest
from anygemm.runtime.plan import Plan, Refusal

_MIN_BOX_KEYS = 4  # The producer looks up the pages of 32 TMA boxes at a time, and those must fill a stage.


class Hopper(LogitsBackend):
    def refusal(self, problem: Problem) -> Refusal | None:
        (_, heads, head_size), keys = problem.q.data.shape, problem.keys
        if keys.format != PER_KEY_FP8:
            return Refusal("the Hopper kernel does not take MX scales", "Use FP8 with one scale for each key")
        if heads > records.MAX_MMA_N or head_size > records.ROW_BYTES:
            return Refusal(
                f"{heads} heads of {head_size} do not fit one Hopper MMA",
                f"Use at most {records.MAX_MMA_N} heads of at most {records.ROW_BYTES}",
            )
        if keys.page_table is not None and (keys.data.shape[1] % _MIN_BOX_KEYS or not self.can_load(keys.data)):
            return Refusal(
                "the Hopper kernel's TMA loads cannot address the cache's pages",
                f"Use pages of a multiple of {_MIN_BOX_KEYS} keys, with the cache, its page stride and the head size"
                " aligned to 16 bytes",
            )
        return None

    def can_load(self, data: View) -> bool:
        """TMA needs contiguous rows on 16-byte boundaries."""
        return data.has_aligned_rows

    def plan_logits(self, plan: Plan, problem: Problem, logits: Logits) -> None:
        q, weights, keys = problem.q.data, problem.weights, problem.keys
        tile = plan.settings.tiling
        if not isinstance(tile, LogitsTile):
            tile = choose_tile(problem, plan.device.shared_memory)
        ranges, schedule = schedule_work(problem, tile.block_queries, plan.sms)
        ctas, (pages, page_size, _) = schedule.partitions * schedule.ctas_per_partition, keys.data.shape
        arguments = {
            "queries": QuerySource(
                TensorMap("query_map", q, (tile.heads, records.ROW_BYTES)),
                cache_policy(read_once=False),
                problem.heads,
                Pointer(weights, hinted=False),
                *map(narrowest, weights.strides),
            ),
            "keys": KeySource(
                TensorMap("key_map", keys.data, (tile.box_keys, records.ROW_BYTES)),
                cache_policy(read_once=keys.page_table is not None and schedule.query_tiles == 1),
                page_size,
                Pointer(keys.scales, hinted=False),
                *map(narrowest, keys.scales.strides[:2]),
            ),
            "table": PageTable.of(keys.page_table, pages),
            "ranges": ranges,
            "schedule": schedule,
            "out": Matrices.by_rows(logits.view),
            "fill": Fill.of(logits, ctas * records.FILL_WARPS),
        }
        call = KernelCall(
            "anygemm.indexer.backends.hopper.device.kernels:hopper_logits",
            arguments,
            {"COMPRESSED": logits.compressed and keys.page_table is None, "TILE": tile},
            grid=ctas,
            warps=4,
            registers=records.LAUNCH_REGISTERS,
            shared_memory=tile.shared_memory,
            extra_warps=records.WARPS - 4,
            summary=f"{tile.block_queries} queries of {tile.heads} heads by {tile.block_keys} keys,"
            f" {tile.key_stages} stages",
        )
        plan.launch(call)
