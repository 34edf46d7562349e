"""`make soak`: three real servers on one GPU, under random traffic for `--seconds`."""

import json
import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

if not os.environ.get("ANYGEMM_TEST_SERVERS"):
    pytest.skip("needs vLLM, and ANYGEMM_TEST_SERVERS=1", allow_module_level=True)

from servers import test_vllm as vllm
from servers.checkpoints import QWEN, Checkpoint
from stress.traffic import keep_busy
from stress.verdicts import findings

IN_ENGINE = Path(__file__).with_name("in_engine")
# Either model's cache then holds about 8000 tokens, which a few long requests fill.
OPTIONS = f"--kv-cache-memory-bytes {32 << 20} --worker-extension-cls soak_gauges.Gauges --disable-uvicorn-access-log"
MANY_EXPERTS = QWEN | {
    "num_experts": 32,
    "moe_intermediate_size": 384,
}  # So that one token takes the few-token kernels.
SERVERS = {
    "deepseek": vllm.SERVERS["mtp"],
    "qwen": vllm.Server("block", f"{vllm.GRAPHS} {vllm.NGRAM}", vllm.ALL_OF_QWEN, MANY_EXPERTS),
    "qwen-nvfp4": vllm.Server("modelopt nvfp4", f"{vllm.EAGER} {vllm.NGRAM}", vllm.ALL_OF_QWEN),
}


def soak(folder, server, seconds, seed):
    began = time.monotonic()
    with vllm.serving(folder, server._replace(options=f"{server.options} {OPTIONS}")) as address:
        start_up, at_start, ready = vllm.read_log(folder), vllm.compiled(folder), time.monotonic() - began
        record = keep_busy(address, seconds, seed)
        log = vllm.read_log(folder)[len(start_up) :].splitlines()
    (folder / "readings.json").write_text(json.dumps(record.readings))
    is_taken = re.search(server.summary, start_up) and "anygemm could not" not in start_up
    return [
        (f"started in {ready:.0f} s, and the plug-in must take every layer", is_taken),
        *findings(record, log, vllm.compiled(folder) - at_start),
        *((line[:200], True) for line in [line for line in log if "WARNING" in line][:12]),
    ]


def report(folder, future):
    """Prints one server's findings, and gives those that are faults."""
    try:
        found = future.result()
    except AssertionError as error:
        before, mark, after = vllm.read_log(folder).partition("Traceback")
        found = [(f"{error}\n{before[-3000:]}{mark}{after[:15000]}", False)]
    print(f"\n{folder.name}, from {folder / 'log'}:")
    print(*(f"  {'' if is_right else 'FAULT '}{line}" for line, is_right in found), sep="\n", flush=True)
    return [f"{folder.name}: {line.splitlines()[0]}" for line, is_right in found if not is_right]


@pytest.mark.gpu
def test_servers_hold_under_load(request, tmp_path, monkeypatch, first_seed):
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")  # For the route that reads the gauges.
    monkeypatch.setenv("PYTHONPATH", str(IN_ENGINE), prepend=os.pathsep)
    futures = {}
    with ThreadPoolExecutor(len(SERVERS)) as pool:
        for name, server in SERVERS.items():
            (folder := tmp_path / name).mkdir()
            Checkpoint(folder / "model", server.config, server.form)
            futures[folder] = pool.submit(soak, folder, server, request.config.getoption("--seconds"), first_seed)
        faults = [fault for folder, future in futures.items() for fault in report(folder, future)]
    assert not faults
