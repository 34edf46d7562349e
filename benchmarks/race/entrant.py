"""One engine of the race, in a process of its own: `python -m benchmarks.race.entrant FOLDER MODEL:ENGINE`.

It must not import anygemm, as a stock engine has none. It talks to the race through files in the folder.
"""

import fcntl
import functools
import json
import os
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.race import timing
from benchmarks.race.models import VOCABULARY, seed_weights
from benchmarks.race.timing import Measure

PREFILL_TOKENS = 16384
DECODES = ((1, 8192), (32, 4096), (256, 512))  # Requests, and the context of each.
DECODE_STEPS = 32
SCORED_TOKENS = 3000
ROUNDS = 3
# FlashAttention 2 has machine code only for SM80, and a newer card would first have to compile all of its PTX.
_AS_SM80, _SPARSE_AS_SM80 = {"backend": "TRITON_ATTN"}, {"sparse_mla_force_mqa": True}


class Engine:
    def __init__(self, model: Path, seed: Callable[[torch.nn.Module], None] = seed_weights, **options: Any) -> None:
        from vllm import LLM
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

        DummyModelLoader.load_weights = lambda _loader, model, _config: seed(model)
        defaults = {
            "load_format": "dummy",
            "skip_tokenizer_init": True,
            "max_model_len": PREFILL_TOKENS + 128,
            "max_num_seqs": 256,
            "max_num_batched_tokens": 8192,
            "kv_cache_memory_bytes": 6 << 30,
            "gpu_memory_utilization": 0.1,
            "enable_prefix_caching": False,
            "compilation_config": {"cudagraph_capture_sizes": [requests for requests, _ in DECODES]},
        }
        if os.environ.get("ANYGEMM_ARCH") == "80":
            is_sparse = "index_topk" in json.loads((model / "config.json").read_text())
            defaults["attention_config"] = _SPARSE_AS_SM80 if is_sparse else _AS_SM80
        self._llm = LLM(str(model), **defaults | options | json.loads(os.environ.get("ENGINE_ARGS", "{}")))
        self._draw = random.Random(0)

    def prompts(self, *lengths: int) -> list[dict[str, list[int]]]:
        return list(map(self._prompt, lengths))

    def complete(self, prompts: list[dict[str, list[int]]], tokens: int, **options: Any) -> list[float]:
        """The log-probability of each new token."""
        replies = self._llm.generate(prompts, _sampling(tokens, logprobs=0, **options), use_tqdm=False)
        outputs = (reply.outputs[0] for reply in replies)
        return [
            row[token].logprob for each in outputs for row, token in zip(each.logprobs, each.token_ids, strict=True)
        ]

    def score(self) -> list[float]:
        """The log-probabilities of a prompt that is the same in every engine."""
        prompt = self._prompt(SCORED_TOKENS)
        rows = self._llm.generate([prompt], _sampling(1, prompt_logprobs=0), use_tqdm=False)[0].prompt_logprobs
        tokens = prompt["prompt_token_ids"]
        return [round(row[token].logprob, 4) for row, token in zip(rows[1:], tokens[1:], strict=True)]

    def prefill(self, measure: Measure) -> Any:
        prompts = [self._prompt(PREFILL_TOKENS)]
        return measure(lambda: self._llm.generate(prompts, _sampling(1), use_tqdm=False))

    def decode(self, requests: int, context: int, measure: Measure) -> Any:
        core = self._llm.llm_engine
        names = [f"r{self._draw.random()}" for _ in range(requests)]
        for name in names:
            core.add_request(name, self._prompt(context), _sampling(100))
        while len(core.step()) < requests:  # Until every prompt has been read.
            pass
        for _ in range(2):
            core.step()
        result = measure(lambda: [core.step() for _ in range(DECODE_STEPS)])
        core.abort_request(names)
        while core.has_unfinished_requests():
            core.step()
        return result

    def _prompt(self, length: int) -> dict[str, list[int]]:
        return {"prompt_token_ids": [self._draw.randrange(2, VOCABULARY) for _ in range(length)]}


def _sampling(tokens: int, temperature: float = 0, **options: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(temperature=temperature, max_tokens=tokens, ignore_eos=True, detokenize=False, **options)


def race(folder: Path, name: str) -> None:
    began = time.monotonic()
    engine = Engine(folder / name.partition(":")[0])
    report: dict[str, Any] = {"start_s": time.monotonic() - began, "logprobs": engine.score()}
    jobs: dict[str, tuple[int, Callable[[Measure], Any]]] = {"prefill": (PREFILL_TOKENS, engine.prefill)}
    for requests, context in DECODES:
        jobs[f"decode-{requests}"] = DECODE_STEPS * requests, functools.partial(engine.decode, requests, context)
    torch.cuda.reset_peak_memory_stats()
    for _, job in jobs.values():
        job(timing.seconds)
    report["peak_bytes"] = torch.cuda.max_memory_allocated()  # What an engine takes beyond stock, its KV cache loses.
    report["warm_s"] = time.monotonic() - began
    (folder / f"{name}.ready").touch()
    while not (folder / "go").exists():
        time.sleep(0.2)

    def in_turn(measure: Measure) -> dict[str, Any]:
        time.sleep(0.1)  # Lets another engine take the lock.
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            return {title: job(measure) for title, (_, job) in jobs.items()}

    rounds = [in_turn(timing.seconds) for _ in range(ROUNDS)]
    profiles = in_turn(timing.profile)
    for title, (tokens, _) in jobs.items():
        report[title] = {"tokens_s": tokens / min(times[title] for times in rounds), **profiles[title]}
    (folder / f"{name}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    race(Path(sys.argv[1]), sys.argv[2])
