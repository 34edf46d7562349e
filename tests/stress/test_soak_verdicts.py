"""The soak run's clients and verdicts, against a mock server with one fault at a time."""

import asyncio
import json
from collections import Counter

import pytest

pytest.importorskip("aiohttp")
pytest.importorskip("prometheus_client")

from aiohttp import test_utils, web

from stress import traffic
from stress.verdicts import COUNTERS, MIB, SLACK, findings, growth

AT_REST = dict.fromkeys((*SLACK, "reserved for FlashAttention", "engine's kernels", "programs"), 0)


class Mock:
    def __init__(self, fault):
        self.fault, self.seen = fault, Counter()
        self.app = web.Application()
        self.app.add_routes([web.post("/v1/completions", self.complete), web.post("/collective_rpc", self.gauges)])
        self.app.add_routes([web.get("/metrics", self.metrics)])

    async def complete(self, request):
        body, reply = await request.json(), web.StreamResponse()
        assert len(body["prompt"]) + body["max_tokens"] < 4096
        self.seen["requests"] += 1
        fault = self.fault if body["max_tokens"] % 8 == 0 else None
        if fault == "status":
            raise web.HTTPInternalServerError
        await reply.prepare(request)
        chosen = {"NaN": float("nan"), "null": None, "even odds": traffic.EVEN_ODDS}.get(fault, -3.0)
        events = [{"choices": [{"logprobs": {"token_logprobs": [chosen]}}], "usage": None}]
        events += [{"error": "the engine died"}] * (fault == "event")
        events += [{"choices": [], "usage": {"completion_tokens": body["max_tokens"] - (fault == "short")}}]
        try:
            for event in events[: 1 if fault == "cut" else None]:
                await asyncio.sleep(0.01)
                await reply.write(f"data: {json.dumps(event)}\n\n".encode())
            await reply.write(b"data: [DONE]\n\n")
        except (ConnectionError, asyncio.CancelledError):
            self.seen["hang-ups"] += 1
        return reply

    async def gauges(self, request):
        if await request.json() == {"method": "prepare_gauges"}:
            self.seen["preparations"] += 1
            return web.json_response({"results": [None]})
        assert self.seen["preparations"] == 1
        self.seen["readings"] += 1
        if self.fault == "dies" and self.seen["readings"] > 2:
            raise web.HTTPInternalServerError
        kernels = ["gemm"] * (1 + (self.fault == "loads" and self.seen["readings"] > 1))
        return web.json_response({"results": [AT_REST | {"kernels": kernels}]})

    async def metrics(self, _):
        lines = (
            f'# TYPE {metric} counter\n{metric}{{engine="0"}} {int(name != self.fault)}.0\n'
            for name, metric in COUNTERS.items()
        )
        return web.Response(text="".join(lines))


def run(mock):
    async def serve():
        async with test_utils.TestServer(mock.app, host="127.0.0.1") as server:
            return await asyncio.to_thread(traffic.keep_busy, f"http://127.0.0.1:{server.port}", 2, 0)

    return asyncio.run(serve())


def faults(found):
    return [line.partition(":")[0] for line, is_right in found if not is_right]


def test_a_sound_server_passes_unless_it_logs_an_error_or_compiles():
    record = run(mock := Mock(None))
    assert faults(findings(record, ["INFO 200 OK", "WARNING slow"], set())) == []
    assert record.requests["completed"] + record.requests["cancelled"] == mock.seen["requests"]
    assert 0 < mock.seen["hang-ups"] <= record.requests["cancelled"]
    for line in ("(EngineCore pid=7) ERROR 12:00 [core.py:9] died", "Traceback (most recent", "anygemm could not"):
        assert faults(findings(record, [line], set())) == ["errors in the log"]
    assert faults(findings(record, [], {"gemm-0"})) == ["kernels compiled later"]


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        *(
            (fault, "request errors")
            for fault in ("status", "event", "short", "cut", "NaN", "null", "even odds", "dies")
        ),
        ("loads", "kernels loaded later"),
        *((name, name) for name in COUNTERS),
    ],
)
def test_each_fault_is_found(fault, finding):
    assert finding in faults(findings(run(Mock(fault)), [], set()))


def readings(name, size, other="programs", count=lambda tick: 0):
    return [AT_REST | {name: size(tick), other: count(tick)} for tick in range(60)]


@pytest.mark.parametrize("name", SLACK)
def test_a_leak_is_growth_and_warming_up_or_a_spike_is_not(name):
    assert faults(growth(readings(name, lambda tick: tick * SLACK[name] / 25))) == [name]
    assert faults(growth(readings(name, lambda tick: min(tick, 15) * SLACK[name]))) == []
    assert faults(growth(readings(name, lambda tick: (tick == 59) * 9 * SLACK[name]))) == []


def test_new_programs_do_not_excuse_the_engines_growth():
    leaking = readings("engine RSS", lambda tick: tick * MIB / 4, "programs", lambda tick: 16 * tick)
    assert faults(growth(leaking)) == ["engine RSS"]


@pytest.mark.parametrize(
    ("name", "cause", "amount"),
    [
        ("engine RSS", "engine's kernels", 1),
        ("engine heap", "engine's kernels", 1),
        ("GPU reserved", "reserved for FlashAttention", 2 * SLACK["GPU reserved"]),
    ],
)
def test_what_vllm_takes_once_is_left_out_and_hides_no_leak(name, cause, amount):
    def step(tick):
        return (tick >= 40) * 2 * SLACK[name]

    def found(size):
        return faults(growth(readings(name, size, cause, lambda tick: (tick >= 40) * amount)))

    assert found(step) == []
    assert found(lambda tick: step(tick) + tick * SLACK[name] / 25) == [name]
    assert found(lambda tick: step(tick) + step(tick - 5)) == [name]
    assert faults(growth(readings(name, step))) == [name]


def test_a_run_that_ended_early_gives_no_verdict_on_memory():
    assert faults(growth(readings("engine RSS", int)[:5])) == ["memory"]
