"""A benchmark report as text."""

from collections import defaultdict

from rich import box
from rich.table import Table

from anygemm.bench.report import Family, Report, Result, Row
from anygemm.cli.terminal import console, format_time, say


def print_heading(report: Report) -> None:
    say(report.conditions, "bold")
    if limits := report.limits:
        rate = f"{limits.operations_a_second / 1e12:.0f} TFLOP/s in {limits.precision}"
        say(f"Measured hardware limit: {rate}, {limits.bytes_a_second / 1e12:.2f} TB/s")
    for peer, reason in report.absent_peers.items():
        say(f"{peer} is left out: {reason}")
    if report.peers:
        say("A peer's column is its time over ours: above 1, anygemm is faster.")


def print_family(report: Report, family: Family) -> None:
    """One table for each of our variants. A baseline is a peer's name, or None for the hardware limit."""
    baselines: list[str | None] = [peer for peer in report.peers if any(peer in row.results for row in family.rows)]
    if any(row.limit_microseconds for row in family.rows):
        baselines.append(None)
    for ours in report.ours:
        say()
        console.print(_table(family, ours, baselines))
        ranked_by = [baseline for baseline in baselines if family.ratios(ours, baseline)]
        if ranked_by and len(family.rows) > 1:
            case, ratio = min(family.ratios(ours, ranked_by[0]).items(), key=lambda item: item[1])
            say(f"Slowest: {case}, at {_format_ratio(ratio, ranked_by[0])} of {ranked_by[0] or 'the limit'}")
        _print_growth(family, ours)
    _print_notes(family)


def _print_growth(family: Family, ours: str) -> None:
    results = {row.case: row.results.get(ours, Result()) for row in family.rows}
    for row in family.rows:
        usual, grown = results.get(row.grown_from or "", Result()), results[row.case]
        if usual.time and grown.time:
            memory = ""
            if usual.peak_bytes is not None and grown.peak_bytes is not None:
                memory = f"; allocates {usual.peak_bytes / 1e6:.1f} MB, then {grown.peak_bytes / 1e6:.1f} MB"
            say(f"{row.case}: {grown.time / usual.time:.1f} times the usual time{memory}")


def _table(family: Family, ours: str, baselines: list[str | None]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(family.name, overflow="fold")
    for heading in (ours, *(baseline or "of limit" for baseline in baselines)):
        table.add_column(heading, justify="right", overflow="fold")
    for row in family.rows:
        result = row.results.get(ours, Result())
        time = format_time(result.time) if result.time else _why_blank(result, "failed")
        table.add_row(row.case, time, *(_ratio_cell(row, ours, baseline) for baseline in baselines))
    if baselines and len(family.rows) > 1:
        means = [_mean_cell(family, ours, baseline) for baseline in baselines]
        table.add_row("geometric mean", "", *means, style="bold")
    return table


def _ratio_cell(row: Row, ours: str, baseline: str | None) -> str:
    if ratio := row.ratio(ours, baseline):
        return _format_ratio(ratio, baseline)
    return _why_blank(row.results.get(baseline or "", Result()), "refused")


def _mean_cell(family: Family, ours: str, baseline: str | None) -> str:
    mean, counted = family.mean(ours, baseline), len(family.ratios(ours, baseline))
    if mean is None:
        return "-"
    coverage = f"({counted} of {len(family.rows)}) " if counted < len(family.rows) else ""
    return coverage + _format_ratio(mean, baseline)


def _format_ratio(ratio: float, baseline: str | None) -> str:
    return f"{ratio:.2f}" if baseline else f"{ratio:.0%}"


def _why_blank(result: Result, did_not_run: str) -> str:
    if not result.problem:
        return "-"
    return "wrong" if result.microseconds else did_not_run


def _print_notes(family: Family) -> None:
    cases_by_problem = defaultdict(list)
    for row in family.rows:
        for name, result in row.results.items():
            if result.problem:
                cases_by_problem[name, result.problem].append(row.case)
            elif result.time and result.restart_microseconds and result.gpu_microseconds:
                cold = f"{format_time(result.time)} and {result.kernels_compiled} kernels from an empty cache"
                warm = f"{format_time(result.restart_microseconds)} from a full one"
                served = f"kernels compiled in serving: {result.kernels_compiled_in_serving}"
                say(f"{name} in {row.case}: {cold}; {warm}, with {format_time(result.gpu_microseconds)} of GPU work")
                say(f"{name} in {row.case}: {served}")
            elif result.time and result.kernels_compiled is not None:
                say(f"{name}: {format_time(result.time)}, kernels compiled: {result.kernels_compiled}")
    for (name, problem), cases in cases_by_problem.items():
        say(f"{name} on {', '.join(cases)}: {problem}", "yellow")
