"""Tiles and arguments for the kernels that store and gather records."""

from typing import Any

from anygemm.attention.caches import Cache
from anygemm.attention.latent.scaling import Scaling
from anygemm.attention.records import record_arguments
from anygemm.core.integers import ceil_div
from anygemm.core.views import View
from anygemm.runtime.kernels import KernelCall, Matrices
from anygemm.runtime.plan import Plan

_STORE_ROWS = 4  # 16 values for each thread.
_GATHER_ROWS = 16


def plan_store(plan: Plan, values: View, tail: View, slots: View, cache: Cache, scaling: Scaling) -> None:
    arguments, constants = _shared(plan, cache, slots, _STORE_ROWS)
    call = KernelCall(
        "anygemm.attention.latent.backends.portable.device.kernels:store_records",
        {**arguments, "values": Matrices.vectorised(values), "tail": Matrices.vectorised(tail), "floor": scaling.floor},
        {**constants, "SCALES": cache.scales.items, "POWER_OF_TWO": scaling.power_of_two},
        grid=plan.grid(ceil_div(slots.numel, _STORE_ROWS)),
        summary=f"quantise and store {_STORE_ROWS} records a tile",
    )
    plan.launch(call)


def plan_gather(plan: Plan, cache: Cache, slots: View, out: View) -> None:
    arguments, constants = _shared(plan, cache, slots, _GATHER_ROWS)
    call = KernelCall(
        "anygemm.attention.latent.backends.portable.device.kernels:gather_records",
        {**arguments, "out": Matrices.vectorised(out)},
        constants,
        grid=plan.grid(ceil_div(slots.numel, _GATHER_ROWS)),
        summary=f"gather {_GATHER_ROWS} records a tile",
    )
    plan.launch(call)


def _shared(plan: Plan, cache: Cache, slots: View, rows: int) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first arguments and constants of both kernels."""
    memory, layout = record_arguments(cache)
    arguments = {"cache": memory, "capacity": cache.slots, "slots": Matrices.scattered(slots), "rows": slots.numel}
    constants = {"LAYOUT": layout, "TAIL_COLUMNS": cache.tail.items, "BLOCK_ROWS": rows, "ARCH": plan.device.capability}
    return arguments, constants
