"""What keeps an engine from serving a model whose layers anygemm can run."""

from collections.abc import Sequence

from anygemm.core.device import Device
from anygemm.models.layers import Experts, Linear, Model, SparseAttention, weights_of


def obstacles(model: Model, gpus: Sequence[Device]) -> list[str]:
    """Why none of vLLM, Aphrodite and SGLang starts the model, on one of these GPUs or with its split."""
    found = []
    older = [gpu.name for gpu in gpus if gpu.kind == "nvidia" and gpu.capability < 90]
    if older and any(isinstance(layer, SparseAttention) for layer in model.layers):
        found.append(
            f"no engine starts this model on {', '.join(older)}, as their sparse attention needs SM90 or later"
        )
    if cut := _cut_layers(model, of_experts=False):
        cause = f"it ends inside the scale blocks of {', '.join(cut)}"
        found.append(f"no engine starts this model with this split, as {cause}: lower --tp")
    return found


def split_note(model: Model) -> str | None:
    if not (cut := _cut_layers(model, of_experts=True)):
        return None
    return (
        f"This split ends inside the scale blocks of {', '.join(cut)}. An engine starts only if it pads, replicates "
        "or restates them, which depends on its release. With --ep equal to --tp, routed experts stay whole"
    )


def _cut_layers(model: Model, of_experts: bool) -> list[str]:
    """Engines demand whole blocks of FP8 weights only: they pad FP4 ones."""
    return [
        layer.name
        for layer in model.layers
        if isinstance(layer, (Linear, Experts)) and layer.cuts_blocks
        if (isinstance(layer, Experts) or layer.is_expert) == of_experts
        if all(weight.storage.is_quantised and not weight.storage.is_fp4 for weight in weights_of(layer))
    ]
