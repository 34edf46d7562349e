"""`anygemm run -- vllm serve`, in configurations whose experts the plug-in takes, and in some that it leaves."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from checkpoints import LAYERS, VOCABULARY, write_checkpoint

pytestmark = pytest.mark.gpu

START_SECONDS, NEW_TOKENS = 480, 12
OPTIONS = """--max-model-len 1024 --max-num-seqs 32 --max-num-batched-tokens 1024 --no-enable-prefix-caching
    --kv-cache-memory-bytes 500000000 --gpu-memory-utilization 0.05 --cudagraph-capture-sizes 1 8 32"""
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
TAKEN, LEFT = f"anygemm takes {LAYERS} of {LAYERS} MoE layers.", f"vLLM keeps {LAYERS}: "
CONFIGURATIONS = {  # The weights' scales, options, variables, and words of the plug-in's summary.
    "default": ("block", "", {}, TAKEN),
    "lora": ("block", "--enable-lora", {}, f"{LEFT}LoRA"),
    "batch-invariant": ("block", "--attention-backend FLASH_ATTN", {"VLLM_BATCH_INVARIANT": "1"}, TAKEN),
    "per-tensor": ("tensor", "", {}, f"{LEFT}the checkpoint's format"),
    "per-channel": ("channel", "", {}, f"{LEFT}the checkpoint's format"),
}


@contextlib.contextmanager
def serving(folder, options, variables):
    """Gives the server's address. Its log is printed at the end."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "anygemm", "run", "--", sys.executable, "-m", "vllm.entrypoints.cli.main"]
    command += ["serve", folder / "model", *f"{OPTIONS} {options} --host 127.0.0.1 --port {port}".split()]
    caches = {"ANYGEMM_CACHE_DIR": str(folder / "kernels"), "VLLM_CACHE_ROOT": str(folder / "vllm")}
    environment = os.environ | OFFLINE | caches | {"VLLM_USE_FLASHINFER_SAMPLER": "0"} | variables
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in (folder / "log").read_text():
            assert server.poll() is None, "the server stopped"
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()
        print((folder / "log").read_text())


def post(address, length, **options):
    prompt = [(7 * place + length) % VOCABULARY for place in range(length)]
    body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, **options}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)


def complete(address, length):
    """The log-probabilities of the tokens that follow a prompt of this length."""
    with post(address, length, max_tokens=NEW_TOKENS, logprobs=0) as reply:
        return json.load(reply)["choices"][0]["logprobs"]["token_logprobs"]


def abandon(address, length):
    """Hang up on a long reply after its first line, which cancels the request."""
    with post(address, length, max_tokens=1000 - length, stream=True) as reply:
        assert reply.readline().startswith(b"data: ")


def compiled(folder):
    return {path.name for path in (folder / "kernels").glob("*")}


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_it_serves(tmp_path, name):
    scaling, options, variables, summary = CONFIGURATIONS[name]
    write_checkpoint(tmp_path / "model", scaling)
    lengths = range(5, 900, 37)
    with serving(tmp_path, options, variables) as address, ThreadPoolExecutor(2 * len(lengths)) as clients:
        at_start = compiled(tmp_path)
        alone = complete(address, lengths[0])
        cancelled = clients.map(lambda length: abandon(address, length), range(1, 600, 61))
        together = list(clients.map(lambda length: complete(address, length), lengths))
        list(cancelled)
        afterwards = complete(address, lengths[0])
    for reply in (alone, *together, afterwards):
        assert len(reply) == NEW_TOKENS
        assert all(-math.log(VOCABULARY) + 1 < each < 0 for each in reply), (
            reply
        )  # Broken layers give NaN or even odds.
    log = (tmp_path / "log").read_text()
    (said,) = (line for line in log.splitlines() if "anygemm takes" in line)
    assert summary in said
    assert "Using DEEPGEMM Fp8 MoE" not in log
    assert any(kernel.startswith("hopper_dense_gemm") for kernel in at_start) == (scaling == "block"), at_start
    if name == "batch-invariant":
        assert together[0] == alone == afterwards
    assert sorted(compiled(tmp_path) - at_start) == [], "these compiled while serving"
