"""Notice an engine's warm-up, and compile at once the kernels that serving will need.

A server warms up by calling DeepGEMM with many row counts on each weight, but not in every layout that it then serves
in. So the calls that serving will make are predicted from one call of the warm-up, and compiled in parallel.

Some kernels still compile at their first use, unless `anygemm warmup` has met them: a tile that serves only a narrow
range of row counts, a number of speculated tokens that no CUDA graph has, and all of them if the warm-up is skipped.
"""

import functools
import logging
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from anygemm.core import settings
from anygemm.core.integers import align, rising
from anygemm.core.views import View
from anygemm.engines.registry import ENGINES
from anygemm.gemm.problem import LayoutKind
from anygemm.models.layouts import Logits, hinted_expert_rows, unhinted_expert_rows
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.observers import PlannedCall
from anygemm.runtime.operation import record_plans
from anygemm.runtime.plan import Plan

logger = logging.getLogger("anygemm")

WARM_UP_CALLS = 16  # So many different calls on one weight mark a warm-up. Fewer wait for no kernel but their own.

_WEIGHT_SLOT = 2  # The tensor that stays the same through a warm-up: a GEMM's b, or the indexer's key cache.
_MAX_WEIGHTS = 4096
# Coarser than the samples of `anygemm warmup`, as the engine waits while they are planned.
_DENSE_ROWS = (*range(16, 256, 16), *sorted({align(int(rows), 64) for rows in rising(256, 1 << 14, 8)}))
_MEAN_EXPERT_ROWS = (0, *rising(1 / 16, 1 << 13, 6))
_PREFILL_KEYS = 4096
_SERVER_PACKAGES = [engine.package for engine in ENGINES if engine.warm_up]

_calls_by_weight: dict[Hashable, set[Hashable]] = {}

Prediction = Callable[[], Plan]  # Plans a call that nobody has made yet.


def on_new_plan(call: PlannedCall) -> None:
    plan = call.plan
    predict = _PREDICTORS.get(plan.operation)
    if predict and _is_wanted(plan) and _reveals_warm_up(call):
        from anygemm.runtime import compiler  # It imports Triton.

        compiler.compile_ahead([kernel for each in predict(call) for kernel in _kernels(each)], plan.device)


def _is_wanted(plan: Plan) -> bool:
    """By default, only in a server: no other program is sure to need the kernels, or uses compile mode."""
    if plan.device.kind != "nvidia" or not plan.has_kernels:
        return False
    if plan.settings.compile_ahead is None:
        return plan.settings.compile_only or any(map(sys.modules.get, _SERVER_PACKAGES))
    return plan.settings.compile_ahead


def _reveals_warm_up(call: PlannedCall) -> bool:
    """Count the call, and return True once for each weight. The same call under another SM budget does not count."""
    plan = call.plan
    views: Sequence[Any] = call.views
    dtypes = tuple(view and view.dtype for view in views)
    weight = plan.operation, plan.device, plan.backend, plan.settings.deterministic, dtypes, views[_WEIGHT_SLOT].shape
    if len(_calls_by_weight) >= _MAX_WEIGHTS:
        _calls_by_weight.clear()
    seen = _calls_by_weight.setdefault(weight, set())
    if len(seen) >= WARM_UP_CALLS:
        return False
    seen.add((views[0].shape, *call.options))
    return len(seen) >= WARM_UP_CALLS  # Racing threads may both compile ahead, which does no harm.


def _kernels(prediction: Prediction) -> list[KernelCall]:
    try:
        plan = prediction()
    except Exception as error:  # noqa: BLE001 - nobody has made that call, so nobody may get its error.
        logger.debug("A call that was predicted has no plan: %r", error)
        return []
    return [step for step in plan.steps if isinstance(step, KernelCall)]


def _same_operation(call: PlannedCall, views: Sequence[View | None], options: Sequence[Hashable]) -> Prediction:
    return functools.partial(call.definition.plan, call.device, views, options, call.plan.settings)


def _predict_dense(call: PlannedCall) -> Iterator[Prediction]:
    """The same GEMM with other row counts."""
    a, a_scales, b, b_scales, d, c = call.views
    for rows in _DENSE_ROWS:
        views = _resized(a, rows), _resized(a_scales, rows), b, b_scales, _resized(d, rows), _resized(c, rows)
        yield _same_operation(call, views, call.options)


def _predict_grouped(call: PlannedCall) -> Iterator[Prediction]:
    """The same GEMM with other loads of the experts, in this layout and in those that engines serve in after it."""
    from anygemm.compat.settings import get_mk_alignment_for_contiguous_layout  # `import anygemm` loads no `compat`.

    arguments: Sequence[Any] = (*call.views, *call.options)
    a, a_scales, b, b_scales, d, layout, hint, seen_kind, _, *recipes = arguments
    experts, alignment = b.shape[0], get_mk_alignment_for_contiguous_layout()
    for kind in dict.fromkeys((seen_kind, *_kinds_served_after(seen_kind, call.plan.settings.compile_only))):
        loads = unhinted_expert_rows(kind, experts, alignment)
        if kind != "row_experts" or (kind == seen_kind and hint is not None):  # Engines give that layout no hint.
            loads = [*(hinted_expert_rows(kind, experts, mean, alignment) for mean in _MEAN_EXPERT_ROWS), *loads]
        for load in loads:
            rows, entries = load.shape, layout._replace(shape=(load.layout_length(experts),))
            views = _resized(a, *rows), _resized(a_scales, *rows), b, b_scales, _resized(d, *rows), entries
            yield _same_operation(call, views, (load.hint, kind, alignment, *recipes))


def _kinds_served_after(kind: LayoutKind, in_compile_mode: bool) -> Iterator[LayoutKind]:
    """An engine is recognised by the way it warms up, so that a replay of its calls is treated alike."""
    for engine in ENGINES:
        if engine.warm_up and engine.warm_up.in_compile_mode == in_compile_mode and kind in engine.warm_up.expert_kinds:
            yield from engine.layouts.expert_kinds


def _predict_prefill(fp8_fp4_names: bool, call: PlannedCall) -> Iterator[Prediction]:
    """The indexer's prefill, from its decode.

    Engines run decode at many sizes to capture their graphs, but skip the logits of prompts as short as those that
    they warm up on.
    """
    from anygemm.models import calls  # It imports `compat`.
    from anygemm.models.layers import Indexer
    from anygemm.models.tensors import Tensors

    arguments: Sequence[Any] = (*call.views, *call.options)
    q, q_scales, _, weights, *_, logits_dtype = arguments
    if q_scales is not None:
        return  # Engines send MX formats on Blackwell only.
    layer = Indexer("indexer", heads=q.shape[2], head_size=q.shape[3], top_k=0)
    forms = [Logits(fp8_fp4_names), *(engine.layouts.logits for engine in ENGINES)]
    for form in dict.fromkeys(form for form in forms if form and form.fp8_fp4_names == fp8_fp4_names):
        typed = form._replace(weights_dtype=weights.dtype, dtype=logits_dtype)
        for rows in (1, _PREFILL_KEYS):
            prefill = calls.mqa_logits(Tensors(), layer, calls.Batch(0, rows, _PREFILL_KEYS), typed)
            yield functools.partial(_plan_like, call.plan, prefill)


def _plan_like(other: Plan, call: Callable[[], object]) -> Plan:
    """Plan a call on meta tensors for the device of another plan, which the `arch` setting has already changed."""
    with settings.scoped(target=other.device, arch=None), record_plans() as plans:
        call()
    return plans[0]


def _resized(view: View | None, *rows: int) -> View | None:
    """A matrix, or a batch of them, with other leading axes but the same columns and strides."""
    if view is None or view.ndim < 2:
        return view
    strides = (rows[-1] * view.strides[-2], *view.strides[-2:])
    return view._replace(shape=(*rows, view.shape[-1]), strides=strides[-len(rows) - 1 :])


# By the name of the operation. Engines warm up no dense GEMM but nt.
_PREDICTORS: dict[str, Callable[[PlannedCall], Iterator[Prediction]]] = {
    "fp8_gemm_nt": _predict_dense,
    "bf16_gemm_nt": _predict_dense,
    **{
        f"m_grouped_{element}_gemm_{layout}": _predict_grouped
        for element in ("fp8", "bf16")
        for layout in ("nt_contiguous", "nn_contiguous", "nt_masked")
    },
    "fp8_paged_mqa_logits": functools.partial(_predict_prefill, False),
    "fp8_fp4_paged_mqa_logits": functools.partial(_predict_prefill, True),
}
