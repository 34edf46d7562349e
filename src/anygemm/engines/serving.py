"""What a user should know before serving: the GPUs that engines refuse, and the models that none of them starts."""

from collections.abc import Sequence

from anygemm.core.device import Device
from anygemm.engines.registry import ENGINES
from anygemm.models.layers import Experts, Linear, Model, SparseAttention, Weight, weights_of

_LIMITS = [engine.limits for engine in ENGINES if engine.limits]
_GPU_FAMILIES = {80: "Ampere", 86: "Ampere", 87: "Ampere", 89: "Ada"}


def is_blackwell(gpu: Device) -> bool:
    """True for later GPUs too. DeepGEMM is tuned there, and anygemm is not."""
    return gpu.capability >= 100


def gpu_caveat(gpu: Device) -> str | None:
    """What a user of an engine should know about this GPU."""
    if is_blackwell(gpu):
        return (
            f"{gpu.name} is Blackwell (SM{gpu.arch}), where DeepGEMM is tuned and anygemm is not: "
            "an engine keeps a DeepGEMM that works, unless ANYGEMM_REPLACE=1 is set"
        )
    if not (refusing := [engine.name for engine in ENGINES if not engine.accepts(gpu)]):
        return None
    *others, last = refusing
    subject = f"{', '.join(others)} and {last} refuse" if others else f"{last} refuses"
    refusal = f"{subject} DeepGEMM's GEMMs on {gpu.name}"
    if gpu.kind == "nvidia":
        family = _GPU_FAMILIES.get(gpu.capability)
        refusal += f" ({family}, SM{gpu.arch})" if family else f" (SM{gpu.arch})"
    if gpu.kind == "nvidia" and gpu.capability < 80:
        return f"{refusal}, and anygemm has no kernels for it either"
    caveat = f"{refusal}; here anygemm's kernels are reached through its native interface and anygemm.nn"
    plug_ins = filter(None, (engine.environment.plug_in for engine in ENGINES))
    has_plug_in = any(gpu.capability in plug_in.capabilities for plug_in in plug_ins)
    return caveat + ", and through vLLM's plug-in" * has_plug_in


def obstacles(model: Model, gpus: Sequence[Device]) -> list[str]:
    """Why no server starts the model, with its split or on one of these GPUs, where no plug-in takes its attention."""
    found = []
    oldest = min(limits.sparse_attention_from for limits in _LIMITS)
    too_old = ", ".join(gpu.name for gpu in gpus if gpu.kind == "nvidia" and gpu.capability < oldest)
    if too_old and any(isinstance(layer, SparseAttention) for layer in model.layers):
        found.append(f"no engine starts this model on {too_old}, as their sparse attention needs SM{oldest} or later")
    if cut := _layers_split_inside_blocks(model, of_experts=False):
        cause = f"it ends inside the scale blocks of {', '.join(cut)}"
        found.append(f"no engine starts this model with this split, as {cause}: lower --tp")
    return found


def split_caveat(model: Model) -> str | None:
    """Experts that are split inside their scale blocks stop only some releases."""
    if not (cut := _layers_split_inside_blocks(model, of_experts=True)):
        return None
    return (
        f"This split ends inside the scale blocks of {', '.join(cut)}. An engine starts only if it pads, replicates "
        "or restates them, which depends on its release. With --ep equal to --tp, routed experts stay whole"
    )


def _layers_split_inside_blocks(model: Model, of_experts: bool) -> list[str]:
    return [
        layer.name
        for layer in model.layers
        if isinstance(layer, (Linear, Experts)) and layer.cuts_blocks
        if (isinstance(layer, Experts) or layer.is_expert) == of_experts
        if all(map(_needs_whole_blocks, weights_of(layer)))
    ]


def _needs_whole_blocks(weight: Weight) -> bool:
    """In every server."""
    stored = weight.storage.format
    if stored is None or not weight.storage.is_quantised:
        return False
    return all(stored.element in limits.whole_blocks_for for limits in _LIMITS)
