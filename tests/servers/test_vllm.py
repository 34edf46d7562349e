"""`anygemm run -- vllm serve` on a machine with no nvcc, with layers that the plug-in takes and some that it leaves."""

import contextlib
import json
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from anygemm.core.device import TARGETS
from servers.checkpoints import DEEPSEEK, QWEN, VOCABULARY, Checkpoint

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("servers")]

START_SECONDS = int(os.environ.get("ANYGEMM_TEST_START_SECONDS", "360"))
REQUEST_SECONDS, NEW_TOKENS, LOG_LINES = 90, 12, 150
LENGTHS = (*range(5, 900, 37), 2500)  # The last is past the indexer's top-k, and takes several batches.
OPTIONS = """--max-model-len 4096 --max-num-seqs 32 --max-num-batched-tokens 1024 --no-enable-prefix-caching
    --kv-cache-memory-bytes 500000000 --gpu-memory-utilization 0.05 --host 127.0.0.1 --tokenizer-mode hf"""
EAGER, GRAPHS = "--enforce-eager", "--cudagraph-capture-sizes 1 8 32"
UNCOMPILED_GRAPHS = (
    '--compilation-config {"mode":0,"cudagraph_mode":"FULL_DECODE_ONLY","cudagraph_capture_sizes":[2,8,32]}'
)
NGRAM = '--speculative-config {"method":"ngram","num_speculative_tokens":3,"prompt_lookup_min":1,"prompt_lookup_max":3}'
MTP = '--speculative-config {"method":"mtp","num_speculative_tokens":1}'
FP8_CACHE = "--kv-cache-dtype fp8_ds_mla"
ALWAYS_SPARSE = '--attention-config {"sparse_mla_force_mqa":true}'  # So that FlashAttention 2 need not be installed.
AS_SM80 = Path(__file__).parents[1] / "as_sm80"
VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "OMP_NUM_THREADS": "1",
}
ALL_OF_QWEN = "takes 4 of 4 linear layers and 2 of 2 MoE layers."
ALL_OF_DEEPSEEK = (
    r"takes (\d\d) of \1 linear layers.* (\d) of \2 MoE layers.* (\d) of \3 indexer layers and \3 of \3 att"
)


class Server(NamedTuple):
    form: str
    options: str
    summary: str  # A pattern in the plug-in's.
    config: dict = QWEN
    is_batch_invariant: bool = False
    is_sm80: bool = False  # As far as it is told.


SERVERS = {
    "default": Server("block", GRAPHS, ALL_OF_QWEN),
    "deepseek": Server("block", GRAPHS, ALL_OF_DEEPSEEK, DEEPSEEK),
    "mtp": Server("block", f"{UNCOMPILED_GRAPHS} {MTP}", ALL_OF_DEEPSEEK, DEEPSEEK),
    "fp8-cache": Server("block", f"{GRAPHS} {FP8_CACHE}", ALL_OF_DEEPSEEK, DEEPSEEK),
    "sparse-invariant": Server("block", EAGER, ALL_OF_DEEPSEEK, DEEPSEEK, True),
    "sm80": Server("block", f"{GRAPHS} {ALWAYS_SPARSE}", ALL_OF_DEEPSEEK, DEEPSEEK, is_sm80=True),
    "sm80-mtp-fp8": Server(
        "block", f"{UNCOMPILED_GRAPHS} {MTP} {FP8_CACHE} {ALWAYS_SPARSE}", ALL_OF_DEEPSEEK, DEEPSEEK, is_sm80=True
    ),
    "mxfp4-ngram": Server("mxfp4", f"{EAGER} {NGRAM}", ALL_OF_QWEN),
    "batch-invariant": Server("compressed", f"{EAGER} --attention-backend FLASH_ATTN", ALL_OF_QWEN, QWEN, True),
    "lora": Server(
        "block", f"{EAGER} --enable-lora", "4 of 4 linear layers and 0 of 2 MoE layers. vLLM keeps 2 MoE: LoRA"
    ),
    "per-tensor": Server("static", EAGER, ALL_OF_QWEN),
    "per-channel": Server("channel", GRAPHS, ALL_OF_QWEN),
    "nvfp4": Server("modelopt nvfp4", GRAPHS, ALL_OF_QWEN),
}


@contextlib.contextmanager
def serving(folder, server):
    """Gives the server's address."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "anygemm", "run", "--", sys.executable, "-m", "vllm.entrypoints.cli.main"]
    command += ["serve", folder / "model", *f"{OPTIONS} {server.options} --port {port}".split()]
    caches = {"ANYGEMM_CACHE_DIR": str(folder / "kernels"), "VLLM_CACHE_ROOT": str(folder / "vllm")}
    mode = {"VLLM_BATCH_INVARIANT": str(int(server.is_batch_invariant))}
    path = os.pathsep.join(each for each in os.get_exec_path() if not Path(each, "nvcc").exists() or each == "/usr/bin")
    environment = (
        os.environ | VARIABLES | caches | mode | {"PATH": path, "DG_JIT_NVCC_COMPILER": str(folder / "absent")}
    )
    if server.is_sm80:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(AS_SM80), os.environ.get("PYTHONPATH")]))
        environment["TRITON_CACHE_DIR"] = str(folder / "triton")
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log, start_new_session=True)
    try:
        deadline = time.monotonic() + START_SECONDS
        while "Application startup complete" not in read_log(folder):
            assert process.poll() is None, "the server stopped"
            assert time.monotonic() < deadline, "the server did not start"
            time.sleep(1)
        yield f"http://127.0.0.1:{port}"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def read_log(folder):
    return (folder / "log").read_text(errors="replace")


def post(address, length, **options):
    prompt = [(7 * place + length) % VOCABULARY for place in range(length)]
    body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, **options}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{address}/v1/completions", json.dumps(body).encode(), headers)
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=REQUEST_SECONDS)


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


def exercise(folder, server):
    with serving(folder, server) as address, ThreadPoolExecutor(2 * len(LENGTHS)) as clients:
        at_start = compiled(folder)
        alone = complete(address, LENGTHS[0])
        cancelled = clients.map(lambda length: abandon(address, length), range(1, 600, 61))
        together = list(clients.map(lambda length: complete(address, length), LENGTHS))
        list(cancelled)
        afterwards = complete(address, LENGTHS[0])
        longest = [complete(address, LENGTHS[-1]) for _ in range(2)]
    return SimpleNamespace(at_start=at_start, alone=alone, together=together, afterwards=afterwards, longest=longest)


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """A server takes minutes to start, mostly on one core, so all that are selected start together."""
    items = (item for item in request.session.items if item.module is request.module)
    folders = {name: tmp_path_factory.mktemp(name) for name in (item.callspec.params["name"] for item in items)}
    for name, folder in folders.items():  # Not in the threads, as transformers' lazy imports race.
        Checkpoint(folder / "model", SERVERS[name].config, SERVERS[name].form)
    with ThreadPoolExecutor(len(folders)) as pool:
        yield {name: (folder, pool.submit(exercise, folder, SERVERS[name])) for name, folder in folders.items()}


def assert_triton_kernels_fit_ampere(folder):
    """The engine's own and Inductor's, by the records in Triton's caches."""
    records = [json.loads(path.with_suffix(".json").read_text()) for path in folder.rglob("*.ttgir")]
    assert {record["arch"] for record in records} == {"sm80"}
    assert max(record["shared"] for record in records) <= TARGETS["sm86"].shared_memory


@pytest.mark.parametrize("name", SERVERS)
def test_it_serves(runs, name):
    server, (folder, future) = SERVERS[name], runs[name]
    future.exception()  # It waits.
    lines = [line[:300] for line in read_log(folder).splitlines()]
    first_error = next((index for index, line in enumerate(lines) if "Traceback" in line), len(lines))
    print(f"From {folder / 'log'}:", *(line for line in lines if "anygemm " in line), "...", sep="\n")
    print(*lines[max(first_error - 30, 0) : first_error + LOG_LINES], sep="\n")
    run = future.result()
    for reply in (run.alone, *run.together, run.afterwards):
        assert len(reply) == NEW_TOKENS
        assert all(-math.log(VOCABULARY) + 1 < each < 0 for each in reply), (
            reply
        )  # Broken layers give NaN or even odds.
    (said,) = (line for line in lines if "anygemm takes" in line)
    assert re.search(server.summary, said)
    assert not [line for line in lines if "anygemm could not" in line or "DeepGEMM warmup" in line]
    kinds = {kernel.partition("-")[0] for kernel in run.at_start}
    assert kinds
    if server.is_sm80:
        assert not [kind for kind in kinds if kind.startswith("hopper")]
        assert_triton_kernels_fit_ampere(folder)
    else:
        assert "hopper_dense_gemm" in kinds or "nvfp4" in server.form, kinds
        assert ({"hopper_logits", "hopper_attention", "hopper_topk"} <= kinds) == (server.config is DEEPSEEK), kinds
    if server.config is DEEPSEEK:
        assert run.longest[0] == run.longest[1]
    if server.is_batch_invariant:
        assert run.together[0] == run.alone == run.afterwards
    assert sorted(compiled(folder) - run.at_start) == [], "these compiled while serving"
