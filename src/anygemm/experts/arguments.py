"""The arguments of an MoE layer, as the two records that go from the public functions to the planners."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anygemm.core.activations import Activation
from anygemm.core.views import View
from anygemm.runtime.plan import Plan


class LayerTensors(NamedTuple):
    """Tensors in a call, and their `View`s in a planner. `moe` and `run_layer` describe each one."""

    x: Any
    x_scales: Any
    w13: Any
    w13_scales: Any
    w2: Any
    w2_scales: Any
    topk_ids: Any
    topk_weights: Any
    expert_map: Any = None
    w13_bias: Any = None
    w2_bias: Any = None
    addend: Any = None
    statistics: Any = None
    workspace: Any = None
    out: Any = None


class LayerOptions(NamedTuple):
    """The arguments that are not tensors. A row order is a plain tuple here, as a compiled graph can hold no other."""

    activation: Activation
    interleaved: bool = False  # The rows of w13 are gates and ups in turn.
    w13_order: tuple[Any, ...] = ()  # The fields of a `RowOrder`. Empty for a checkpoint's order.
    w2_order: tuple[Any, ...] = ()
    expected_tokens: int | None = None  # If given, kernels are chosen for this many tokens and not for those of x.


# What an `Operation` needs to know about `LayerTensors`, by the names that error messages use.
_DESCRIPTIONS = {
    "x_scales": "the scales of x",
    "w13": "the data of w13",
    "w13_scales": "the scales of w13",
    "w2": "the data of w2",
    "w2_scales": "the scales of w2",
}
TENSOR_NAMES = tuple(_DESCRIPTIONS.get(field, field) for field in LayerTensors._fields)
OPTIONAL_TENSORS = ("the scales of x", "the scales of w13", "the scales of w2", *LayerTensors._field_defaults)
WRITTEN_TENSORS = ("statistics", "workspace", "out")


def with_records(planner: Callable[..., Sequence[View]], own_tensors: int = 0) -> Callable[..., Sequence[View]]:
    """Adapt `planner(plan, *own_tensors, tensors, options, *own_options)` to an `Operation`'s flat arguments."""
    tensors_end = own_tensors + len(LayerTensors._fields)
    options_end = tensors_end + len(LayerOptions._fields)

    def flat_planner(plan: Plan, *arguments: Any) -> Sequence[View]:
        tensors = LayerTensors._make(arguments[own_tensors:tensors_end])
        options = LayerOptions._make(arguments[tensors_end:options_end])
        return planner(plan, *arguments[:own_tensors], tensors, options, *arguments[options_end:])

    return flat_planner
