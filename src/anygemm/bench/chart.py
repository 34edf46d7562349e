"""The chart: our ratio to the first peer by family, with a dot for each shape."""

import importlib
import io
from pathlib import Path
from typing import Any

from anygemm.bench.report import Report
from anygemm.core.errors import AnygemmError, bad_argument

# Mid-tones on a transparent ground read on light and dark pages alike.
INK, WIN, LOSS = "#7a828c", "#2f8fdd", "#e07b28"
STYLE: dict[Any, Any] = {
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    "font.size": 11,
    "svg.hashsalt": "anygemm",  # The same report gives the same file.
}
_TICKS = (0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64)
_FINE_TICKS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.25, 1.5, 1.75, 2, 2.5, 3, 4, 5, 6, 8)


def chart_format(path: Path) -> str:
    """Raises unless a chart can be drawn for this file name."""
    if path.suffix.lower() not in (".svg", ".png"):
        raise bad_argument("bench", "--chart", "end in .svg or .png", path)
    try:
        importlib.import_module("matplotlib")
    except ImportError as error:
        raise AnygemmError(f"bench: --chart needs matplotlib, from the extra anygemm[plot] ({error})") from error
    return path.suffix.lower()[1:]


def draw_chart(report: Report, image_format: str) -> bytes:
    """For our first variant, against the first peer that has a time."""
    import matplotlib as mpl
    from matplotlib.figure import Figure

    pairs = [(ours, peer) for ours in report.ours[:1] for peer in report.peers]
    pairs = [pair for pair in pairs if any(family.ratios(*pair) for family in report.families)]
    if not pairs:
        raise AnygemmError("bench: there is nothing to chart, as no case has both our time and a peer's")
    ours, peer = pairs[0]
    families = [family for family in report.families if family.ratios(ours, peer)]
    every_ratio = [ratio for family in families for ratio in family.ratios(ours, peer).values()]
    low, high = min(*every_ratio, 0.9) / 1.08, max(*every_ratio, 1.25) * 1.08

    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 1.6 + 0.55 * len(families)), layout="constrained")
        axes = figure.add_subplot(xscale="log", xlim=(low, high), ylim=(len(families) - 0.5, -0.5))
        axes.axvline(1, color=INK, linewidth=1.2)
        for line, family in enumerate(families):
            ratios, mean = sorted(family.ratios(ours, peer).values()), family.mean(ours, peer) or 1
            # Neighbours alternate between three heights, so that close dots stay apart.
            heights = [line + (0, -0.16, 0.16)[index % 3] for index in range(len(ratios))]
            colours = [WIN if ratio >= 1 else LOSS for ratio in ratios]
            axes.scatter(ratios, heights, s=42, c=colours, alpha=0.85, linewidths=0, zorder=3)
            axes.vlines(mean, line - 0.32, line + 0.32, color=INK, linewidth=3, zorder=2)
            place = axes.get_yaxis_transform()
            axes.text(1.02, line, f"{mean:.2f}x", transform=place, va="center", weight="bold")
        ticks = [tick for tick in (_FINE_TICKS if high / low < 5 else _TICKS) if low <= tick <= high]
        axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
        axes.set_yticks(range(len(families)), [family.name for family in families])
        axes.minorticks_off()
        axes.tick_params(length=0, pad=6)
        axes.grid(axis="x", color=INK, alpha=0.2)
        axes.spines[:].set_visible(False)
        axes.set_title(f"Speed of {ours} relative to {peer}", loc="left", weight="bold")
        axes.set_xlabel(f"{peer}'s time over ours. A dot is a shape; a bar is the geometric mean.", size=10, labelpad=8)
        figure.supxlabel(report.conditions, size=8.5)
        image = io.BytesIO()
        metadata = {"Date": None, "Creator": None} if image_format == "svg" else {"Software": None}
        figure.savefig(image, format=image_format, dpi=160, transparent=True, metadata=metadata)
    return image.getvalue()
