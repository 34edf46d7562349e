"""The line at start-up that says which layers the plug-in took, and why not the others."""

from collections.abc import Sequence

_NAMES_SHOWN = 3


def summarise(refusals: Sequence[tuple[str, str | None]]) -> str:
    """`refusals` has each layer's name, and why it was left or None."""
    left: dict[str, list[str]] = {}
    for name, reason in refusals:
        if reason is not None:
            left.setdefault(reason, []).append(name)
    taken = len(refusals) - sum(map(len, left.values()))
    sentences = [f"anygemm takes {taken} of {len(refusals)} MoE layers."]
    for reason, names in left.items():
        which = ", ".join(names) if len(names) <= _NAMES_SHOWN and len(names) < len(refusals) else len(names)
        sentences.append(f"vLLM keeps {which}: {reason}.")
    return " ".join([*sentences, "Linear layers stay vLLM's, and reach anygemm where they call DeepGEMM."])
