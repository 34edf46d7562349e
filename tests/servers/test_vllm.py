"""`anygemm run -- vllm serve`, in configurations that vLLM serves without DeepGEMM's experts."""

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

from checkpoints import VOCABULARY, write_checkpoint

pytestmark = pytest.mark.gpu

START_SECONDS, NEW_TOKENS = 480, 12
OPTIONS = """--max-model-len 1024 --max-num-seqs 32 --max-num-batched-tokens 1024 --no-enable-prefix-caching
    --kv-cache-memory-bytes 500000000 --gpu-memory-utilization 0.05 --cudagraph-capture-sizes 1 8 32"""
OFFLINE = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
CONFIGURATIONS = {  # The weights' scales, options, and variables.
    "default": ("block", "", {}),
    "lora": ("block", "--enable-lora", {}),
    "batch-invariant": ("block", "--attention-backend FLASH_ATTN", {"VLLM_BATCH_INVARIANT": "1"}),
    "per-tensor": ("tensor", "", {}),
    "per-channel": ("channel", "", {}),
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


def complete(address, length):
    """The log-probabilities of the tokens that follow a prompt of this length."""
    prompt = [(7 * place + length) % VOCABULARY for place in range(length)]
    body = {"prompt": prompt, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0, "ignore_eos": True}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as reply:
        return json.load(reply)["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_it_serves(tmp_path, name):
    scaling, options, variables = CONFIGURATIONS[name]
    write_checkpoint(tmp_path / "model", scaling)
    lengths = range(5, 900, 37)
    with serving(tmp_path, options, variables) as address, ThreadPoolExecutor(len(lengths)) as clients:
        alone = complete(address, lengths[0])
        together = list(clients.map(lambda length: complete(address, length), lengths))
    for reply in (alone, *together):
        assert len(reply) == NEW_TOKENS
        assert all(-math.log(VOCABULARY) + 1 < each < 0 for each in reply)  # Broken layers give NaN or even odds.
    assert any((tmp_path / "kernels").glob("hopper_dense_gemm*")) == (scaling == "block")
    assert "Using DEEPGEMM Fp8 MoE" not in (tmp_path / "log").read_text()
    if name == "batch-invariant":
        assert together[0] == alone
