"""Which selections the Hopper kernel takes, the size of its CTAs and clusters, and its launch."""

from typing import NamedTuple

import torch

from anygemm.core.device import Device
from anygemm.core.integers import align, ceil_div
from anygemm.indexer.records import PageTable, Ranges
from anygemm.indexer.selection.backends.hopper import smem
from anygemm.indexer.selection.problem import Selection, Selector
from anygemm.runtime.kernels import KernelCall, Matrices
from anygemm.runtime.plan import Plan, Refusal

_CLUSTERS = (1, 2, 4, smem.MAX_CLUSTER)
_MAX_SLICE = 1 << 20  # Its bitmap takes most of an SM's shared memory.
_REGISTERS = 64
_SMALL_CTA, _LARGE_CTA = 8, 16  # In warps. Only the large one has the code for clusters.


class HistogramConfig(NamedTuple):
    warps: int
    cluster: int  # CTAs that share a long row.


def refusal(plan: Plan, largest: Selection) -> Refusal | None:
    view = largest.logits.view
    if view.dtype != torch.float32 or (view.strides[1] != 1 and view.shape[1] > 1):
        return Refusal("the Hopper kernel reads only contiguous rows of FP32")
    if largest.bounds.max_length > _MAX_SLICE:
        return Refusal(f"the Hopper kernel takes rows of up to {_MAX_SLICE} logits")
    return None


def choose_config(rows: int, max_length: int, device: Device, sms: int) -> HistogramConfig:
    """Few rows get larger CTAs, in clusters. With many, small CTAs on one SM hide each other's barriers."""
    if rows > device.sms * (1 if max_length <= smem.LONGEST_SOLO_ROW else 2):
        return HistogramConfig(_SMALL_CTA, 1)
    fitting = [size for size in _CLUSTERS if size == 1 or rows <= min(device.clusters[size - 1], sms // size)]
    return HistogramConfig(_LARGE_CTA, fitting[-1] if max_length > smem.LONGEST_SOLO_ROW else 1)


def selector(plan: Plan, largest: Selection) -> Selector:
    (max_rows, k), max_length = largest.out.shape, largest.bounds.max_length
    config = plan.settings.tiling
    if not isinstance(config, HistogramConfig):
        config = choose_config(max_rows, max_length, plan.device, plan.sms)
    warps, cluster = config
    assert cluster == 1 or warps == _LARGE_CTA
    bitmap = smem.HISTOGRAM + 4 * align(max(smem.BINS, k), 4)
    longest_slice = max(ceil_div(max_length, cluster), min(max_length, smem.LONGEST_SOLO_ROW))

    def select(selection: Selection) -> None:
        rows, queries, (pages, page_size) = selection.out.shape[0], selection.queries_per_request, selection.cache_shape
        arguments = {
            "logits": Matrices.scattered(selection.logits.view),
            "ranges": Ranges.of(selection.bounds, rows // queries, queries),
            "k": k,
            "is_compressed": int(selection.logits.compressed),
            "table": PageTable.of(selection.page_table, pages),
            "page_size": page_size,
            "adds_start": int(selection.as_slots),
            "out": Matrices.scattered(selection.out),
            "cluster": cluster,
            "bitmap": bitmap,
        }
        call = KernelCall(
            "anygemm.indexer.selection.backends.hopper.device.kernels:hopper_topk",
            arguments,
            {"WARPS": warps, "MAX_RANKS": smem.MAX_CLUSTER if warps == _LARGE_CTA else 1},
            grid=max(plan.grid(rows * cluster) // cluster, 1) * cluster,
            warps=warps,
            registers=_REGISTERS,
            cluster=cluster,
            starts_early=True,
            shared_memory=bitmap + longest_slice // smem.GROUP + 16,  # Slices are aligned, and so may be longer.
            summary=f"the top {k} of each row by a histogram" + f", in clusters of {cluster}" * (cluster > 1),
        )
        plan.launch(call)

    return select
