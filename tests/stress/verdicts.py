"""What a soak run must show. Each finding is a line of figures, and whether they are as they should be."""

import re
from collections import Counter
from itertools import pairwise

MIB = 1 << 20
ENGINE_ON_HOST = ("engine RSS", "engine heap")
# Allocators keep what a rare batch needed, in steps of up to 20 MiB on the GPU.
SLACK = {
    "engine RSS": 4 * MIB,
    "engine heap": 4 * MIB,
    "HTTP server RSS": 2 * MIB,
    "GPU allocated": 2 * MIB,
    "GPU reserved": 64 * MIB,
}
LEAST_READINGS = 12
REQUESTS = ("completed", "completed past the top-k", "cancelled")
COUNTERS = {
    "tokens generated": "vllm:generation_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
    "draft tokens": "vllm:spec_decode_num_draft_tokens_total",
}
LOGGED_ERROR = re.compile(r"\b(ERROR|CRITICAL|Traceback)\b|anygemm could not")


def none_of(name, found, shown=5):
    return f"{name}: {len(found)}" + "".join(f"\n      {each[:250]}" for each in found[:shown]), not found


def less_the_engines_own(readings):
    """Leaves out what vLLM takes once: growth in a tick that compiles a kernel of its own, and attention's scratch."""
    its_own = Counter()
    for before, now in pairwise([readings[0], *readings]):
        if now["engine's kernels"] > before["engine's kernels"]:
            its_own.update({name: now[name] - before[name] for name in ENGINE_ON_HOST})
        its_own["GPU reserved"] = now["reserved for FlashAttention"]
        yield {name: now[name] - its_own[name] for name in SLACK}


def lowest(readings, names):
    """The least in the third sixth of the run, and that in the last. A leak raises it, and a busy step does not."""
    sixth = len(readings) // 6
    windows = readings[2 * sixth : 3 * sixth], readings[-sixth:]
    return [{name: min(each[name] for each in window) for name in names} for window in windows]


def growth(readings):
    if len(readings) < LEAST_READINGS:
        yield f"memory: {len(readings)} readings are too few", False
        return
    early, late = lowest(readings, (*SLACK, "programs"))
    counted_early, counted_late = lowest(list(less_the_engines_own(readings)), SLACK)
    yield f"cached programs: {early['programs']} early, {late['programs']} late", True
    for name, allowed in SLACK.items():
        grown = counted_late[name] - counted_early[name]
        figures = f"{early[name] / MIB:.1f} MiB early, {late[name] / MIB:.1f} late"
        yield f"{name}: {figures} ({grown / MIB:+.1f} counted, {allowed / MIB:.0f} allowed)", grown <= allowed


def findings(record, log, compiled):
    """`log` has the lines that the server wrote after start-up, and `compiled` the kernels that it saved since."""
    yield f"busy for {record.seconds:.0f} s", True
    for kind in REQUESTS:
        yield f"requests {kind}: {record.requests[kind]}", record.requests[kind] > 0
    for name, metric in COUNTERS.items():
        yield f"{name}: {record.metrics[metric]:.0f}", record.metrics[metric] > 0
    yield none_of("request errors", record.errors)
    yield none_of("errors in the log", list(filter(LOGGED_ERROR.search, log)), shown=120)
    first, last = (record.readings[end]["kernels"] if record.readings else [] for end in (0, -1))
    yield f"kernels loaded at start-up: {len(first)}", bool(first)
    yield none_of("kernels loaded later", last[len(first) :])
    yield none_of("kernels compiled later", sorted(compiled))
    yield from growth(record.readings)
