"""What the portable back end needs, and how it turns a problem into a launch. It refuses nothing."""

from anygemm.core.dtypes import PACKED_UE8M0
from anygemm.core.views import View
from anygemm.indexer.backend import LogitsBackend
from anygemm.indexer.backends.portable.records import KeySource, LogitsTile, Mode
from anygemm.indexer.backends.portable.tiles import choose_tile
from anygemm.indexer.problem import Logits, Problem
from anygemm.indexer.records import Fill, PageTable, schedule_work
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer, narrowest
from anygemm.runtime.plan import Plan


class Portable(LogitsBackend):
    def can_load(self, data: View) -> bool:
        """Rows must be contiguous, but may have any alignment."""
        return data.strides[2] == 1 or data.shape[2] == 1

    def plan_logits(self, plan: Plan, problem: Problem, logits: Logits) -> None:
        q, keys = problem.q, problem.keys
        tile = plan.settings.tiling
        if not isinstance(tile, LogitsTile):
            tile = choose_tile(problem, plan.device)
        mode = _mode(plan, problem, logits, tile)
        if keys.page_table is not None and mode.key_alignment < 4:
            remedy = "Align the cache, its page stride and its head size to 16 bytes"
            plan.miss_tuned_path("the cache's keys are misaligned, so they are loaded byte by byte", remedy)
        ranges, schedule = schedule_work(problem, tile.block_queries, plan.grid(tile.ctas_per_sm * plan.device.sms))
        ctas = schedule.partitions * schedule.ctas_per_partition
        arguments = {
            "q": Matrices.vectorised(q.data),
            "q_scales": q.scales and Matrices.scattered(q.scales),
            "weights": Matrices.scattered(problem.weights),
            "heads": problem.heads,
            "keys": KeySource(
                Pointer(keys.data.as_bytes()),
                narrowest(keys.data.strides[0] // mode.key_alignment),
                narrowest(keys.data.strides[1] // mode.key_alignment),
                Pointer(keys.scales, hinted=False),
                narrowest(keys.scales.strides[0]),
                narrowest(keys.scales.strides[1]),
            ),
            "table": PageTable.of(keys.page_table, keys.data.shape[0]),
            "ranges": ranges,
            "schedule": schedule,
            "out": Matrices.by_rows(logits.view),
            "fill": Fill.of(logits, ctas),
        }
        call = KernelCall(
            "anygemm.indexer.backends.portable.device.kernels:portable_logits",
            arguments,
            {"TILE": tile, "MODE": mode, "ARCH": plan.device.capability},
            grid=ctas,
            warps=tile.warps,
            registers=tile.registers if plan.device.kind == "nvidia" else None,
            stages=1 if mode.loops_over_query else tile.stages,
            summary=f"{tile.block_queries} queries of {tile.block_heads} heads by {tile.block_keys} keys,"
            f" {tile.stages} stages",
        )
        plan.launch(call)


def _mode(plan: Plan, problem: Problem, logits: Logits, tile: LogitsTile) -> Mode:
    keys, is_paged = problem.keys, problem.keys.page_table is not None
    head_size, alignment = keys.head_size, keys.data_alignment
    mx_block = keys.format.block[-1] if keys.format.scale == PACKED_UE8M0 else 0
    lacks_fp8_mma = 80 <= plan.device.capability < 89
    return Mode(
        head_size=head_size,
        values_per_byte=keys.format.values_per_item,
        mx_block=mx_block,
        page_size=keys.data.shape[1] if is_paged else 0,
        key_alignment=alignment,
        aligned_scales=keys.has_aligned_scales,
        decodes_pairs=lacks_fp8_mma and alignment > 1 and problem.q.data.has_aligned_rows and not mx_block,
        loops_over_query=problem.heads > tile.block_heads or head_size > tile.block_k,
        upcasts=not plan.device.is_gpu,
        compressed=logits.compressed and not is_paged,
    )
