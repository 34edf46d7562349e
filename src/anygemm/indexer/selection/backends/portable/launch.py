"""Turn a selection into launches: one for its rows, after one for slices of them where the rows are few and long."""

import torch

from anygemm.indexer.records import PageTable, Ranges
from anygemm.indexer.selection.backends.portable.config import TopKConfig, choose_config, count_slices
from anygemm.indexer.selection.problem import Selection, Selector
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan


def refusal(plan: Plan, largest: Selection) -> None:
    return None


def selector(plan: Plan, largest: Selection) -> Selector:
    (max_rows, k), max_length = largest.out.shape, largest.bounds.max_length
    config = plan.settings.tiling
    if not isinstance(config, TopKConfig):
        config = choose_config(max_rows, max_length, k, plan.device)
    slices = count_slices(max_rows, max_length, k, config, plan.device)
    ctas = plan.grid(min(max_rows * slices, plan.device.sms * config.ctas_per_sm))
    scratch = Pointer(plan.allocate((ctas * config.capacity,), torch.int64), hinted=False)
    slice_results = Pointer(plan.allocate((max_rows * slices * k,), torch.int64), hinted=False) if slices > 1 else None

    def select(selection: Selection) -> None:
        rows, queries, (pages, page_size) = selection.out.shape[0], selection.queries_per_request, selection.cache_shape
        arguments = {
            "logits": Matrices.by_rows(selection.logits.view),
            "ranges": Ranges.of(selection.bounds, rows // queries, queries),
            "scratch": scratch,
            "slice_results": slice_results,
            "slices": slices,
            "k": k,
        }
        in_slices = KernelCall(
            "anygemm.indexer.selection.backends.portable.device.kernels:select_in_slices",
            arguments,
            {
                "COMPRESSED": selection.logits.compressed,
                "CAPACITY": config.capacity,
                "THREADS": config.warps * plan.device.warp_size,
                "ARCH": plan.device.capability,
            },
            grid=min(ctas, rows * slices),
            warps=config.warps,
            registers=config.registers if plan.device.kind == "nvidia" else None,
            summary=f"the top {k} of up to {slices} slices of each row",
        )
        if slice_results:
            plan.launch(in_slices)
        results = {
            "table": PageTable.of(selection.page_table, pages),
            "page_size": page_size,
            "adds_start": int(selection.as_slots),
            "out": Matrices.by_rows(selection.out),
        }
        in_rows = in_slices._replace(
            kernel="anygemm.indexer.selection.backends.portable.device.kernels:select_in_rows",
            arguments=arguments | results,
            grid=min(ctas, rows),
            summary=f"the top {k} of each row, from {config.capacity} candidates at a time",
        )
        plan.launch(in_rows)

    return select
