"""The line at start-up that says which layers the plug-in took, and why not the others."""

from collections.abc import Mapping, Sequence

_NAMES_SHOWN = 3

Refusals = Sequence[tuple[str, str | None]]  # Each layer's name, and why it was left or None.


def summarise(engine: str, kinds: Mapping[str, Refusals]) -> str:
    counts, sentences = [], []
    for kind, layers in kinds.items():
        left: dict[str, list[str]] = {}
        for name, reason in layers:
            if reason is not None:
                left.setdefault(reason, []).append(name)
        counts.append(f"{len(layers) - sum(map(len, left.values()))} of {len(layers)} {kind} layers")
        for reason, names in left.items():
            is_named = len(names) <= _NAMES_SHOWN and len(names) < len(layers)
            sentences.append(f"{engine} keeps {', '.join(names) if is_named else f'{len(names)} {kind}'}: {reason}.")
    listed = " and ".join(filter(None, (", ".join(counts[:-1]), counts[-1])))
    return " ".join([f"anygemm takes {listed}.", *sentences])
