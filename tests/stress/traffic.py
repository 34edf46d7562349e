"""Clients that keep a vLLM server busy, and a record of what they and its gauges saw."""

import asyncio
import json
import math
import random
import time
from collections import Counter
from dataclasses import dataclass, field

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from servers.checkpoints import DEEPSEEK, VOCABULARY

TOP_K, LONGEST_PROMPT, MOST_NEW_TOKENS = DEEPSEEK["index_topk"], 3600, 400
CLIENTS = (40,) * 7 + (6,) * 4 + (1,) * 4  # Tick by tick. Small batches have kernels of their own.
LEAST_TICKS, REQUEST_SECONDS, MOST_ERRORS = 60, 90, 20
EVEN_ODDS = -math.log(VOCABULARY)


@dataclass
class Record:
    readings: list = field(default_factory=list)  # One before the first request, and then one a tick.
    requests: Counter = field(default_factory=Counter)
    errors: list = field(default_factory=list)
    metrics: Counter = field(default_factory=Counter)
    seconds: float = 0


def log_uniform(draw, least, most):
    return least * (most / least) ** draw.random()


async def read_reply(reply, tokens):
    """A server that fails after the status line sends the error as an event."""
    counted = None
    async for line in reply.content:
        if line.startswith(b"data: {"):
            event = json.loads(line.removeprefix(b"data: "))
            assert "error" not in event, event
            for choice in event["choices"]:
                chosen = (choice["logprobs"] or {}).get("token_logprobs", [])
                assert all(EVEN_ODDS + 1 < each < 0 for each in chosen), f"log-probabilities of {chosen}"
            counted = (event.get("usage") or {}).get("completion_tokens")
    assert counted == tokens, f"{counted} tokens, not {tokens}"


async def request(session, draw):
    """Gives the kinds that it counts as."""
    is_long, is_impatient = draw.random() < 0.1, draw.random() < 0.25
    length = draw.randint(TOP_K + 1, LONGEST_PROMPT) if is_long else round(log_uniform(draw, 1, TOP_K))
    tokens = round(log_uniform(draw, 1, MOST_NEW_TOKENS))
    body = {"prompt": draw.choices(range(VOCABULARY), k=length), "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "logprobs": 0, "stream": True, "stream_options": {"include_usage": True}}
    patience = log_uniform(draw, 0.002, 2) if is_impatient else None  # It may be queued, in prefill or decoding.
    async with session.post("/v1/completions", json=body) as reply:
        assert reply.status == 200, f"status {reply.status}: {await reply.text()}"
        try:
            await asyncio.wait_for(read_reply(reply, tokens), patience)
        except asyncio.TimeoutError:
            if not is_impatient:
                raise
            reply.close()
            return ["cancelled"]
    return ["completed", *["completed past the top-k"] * is_long]


async def drive(address, seconds, seed, record):
    def is_running():
        return time.monotonic() < began + seconds and len(record.errors) < MOST_ERRORS

    async def client(number):
        draw = random.Random(f"{seed} {number}")
        while is_running():
            if number >= CLIENTS[int((time.monotonic() - began) / tick) % len(CLIENTS)]:
                await asyncio.sleep(tick / 4)
                continue
            try:
                record.requests.update(await request(session, draw))
            except Exception as error:  # noqa: BLE001 - each is a finding.
                record.errors.append(repr(error))

    async def call_worker(method):
        async with session.post("/collective_rpc", json={"method": method}, raise_for_status=True) as reply:
            return (await reply.json())["results"]

    async def read_gauges():
        record.readings += await call_worker("read_gauges")

    async def watch():
        while is_running():
            await asyncio.sleep(tick)
            await read_gauges()

    connector = aiohttp.TCPConnector(force_close=True)  # The server may close an idle connection as it is reused.
    async with aiohttp.ClientSession(
        address, connector=connector, timeout=aiohttp.ClientTimeout(REQUEST_SECONDS)
    ) as session:
        await call_worker("prepare_gauges")
        await read_gauges()
        began, tick = time.monotonic(), min(seconds / LEAST_TICKS, 1)
        await asyncio.gather(watch(), *map(client, range(max(CLIENTS))))
        await read_gauges()
        async with session.get("/metrics", raise_for_status=True) as reply:
            for family in text_string_to_metric_families(await reply.text()):
                for sample in family.samples:
                    record.metrics[sample.name] += sample.value


def keep_busy(address, seconds, seed):
    record, began = Record(), time.monotonic()
    try:
        asyncio.run(drive(address, seconds, seed, record))
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        record.errors.append(f"reading the server's figures: {error!r}")
    record.seconds = time.monotonic() - began
    return record
