"""Draw a race's ratios: `python -m benchmarks.race.chart RACE.json CHART.svg`."""

import json
from pathlib import Path

import matplotlib as mpl
import typer
from matplotlib.figure import Figure

from anygemm.bench.chart import INK, LOSS, STYLE, WIN

_MODELS = {"qwen": "Qwen3-30B-A3B-FP8, 16 layers", "dsv32": "DeepSeek-V3.2, 7 layers of one rank"}
_JOBS = {
    "prefill": "Prefill",
    "decode-1": "Decode, 1 request",
    "decode-32": "32 requests",
    "decode-256": "256 requests",
}


def draw(race: Path, chart: Path) -> None:
    """Stock vLLM's GPU-busy time over that under `anygemm run`, for each model that has both."""
    reports = json.loads(race.read_text())
    models = [model for model in _MODELS if {f"{model}:stock", f"{model}:ours"} <= reports.keys()]
    with mpl.rc_context(STYLE):
        figure = Figure(figsize=(8.5, 2.5), layout="constrained")
        panels = figure.subplots(1, len(models), sharex=True, sharey=True, squeeze=False)[0]
        for model, axes in zip(models, panels, strict=True):
            stock, ours = reports[f"{model}:stock"], reports[f"{model}:ours"]
            ratios = [stock[job]["busy_us"] / ours[job]["busy_us"] for job in _JOBS]
            bars = axes.barh(list(_JOBS.values()), ratios, 0.62, color=[WIN if each >= 1 else LOSS for each in ratios])
            axes.bar_label(bars, fmt="%.2fx", padding=4, weight="bold")
            axes.axvline(1, color=INK, linewidth=1.2)
            axes.set_xticks([1], ["stock vLLM"])
            axes.set_title(_MODELS[model], loc="left", size=11, weight="bold")
            axes.margins(x=0.16)
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
        panels[0].invert_yaxis()
        figure.supxlabel("Speed under anygemm run, by the time that the GPU is busy", size=10)
        figure.savefig(chart, transparent=True, metadata={"Date": None} if chart.suffix == ".svg" else None)


if __name__ == "__main__":
    typer.run(draw)
