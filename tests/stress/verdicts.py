"""What a soak run must show. Each finding is a line of figures, and whether they are as they should be."""

import re

MIB = 1 << 20
# Allocators keep what a rare batch needed, in steps of up to 20 MiB on the GPU.
SLACK = {"engine RSS": 4 * MIB, "HTTP server RSS": 2 * MIB, "GPU allocated": 2 * MIB, "GPU reserved": 64 * MIB}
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


def growth(readings):
    """The least in the third sixth of the run against that in the last. A leak raises it, and a busy step does not."""
    if len(readings) < LEAST_READINGS:
        yield f"memory: {len(readings)} readings are too few", False
        return
    sixth = len(readings) // 6
    windows = readings[2 * sixth : 3 * sixth], readings[-sixth:]
    early, late = ({name: min(each[name] for each in window) for name in (*SLACK, "programs")} for window in windows)
    yield f"cached programs: {early['programs']} early, {late['programs']} late", True
    for name, allowed in SLACK.items():
        grown = late[name] - early[name]
        figures = f"{early[name] / MIB:.1f} MiB early, {late[name] / MIB:.1f} late"
        yield f"{name}: {figures} ({grown / MIB:+.1f}, allowed {allowed / MIB:.0f})", grown <= allowed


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
