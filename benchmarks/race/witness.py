"""One engine that passes for SM80, recorded and audited: `python -m benchmarks.race.witness FOLDER RUN`."""

import contextlib
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

from benchmarks.race import record
from benchmarks.race.audit import Audit
from benchmarks.race.entrant import PREFILL_TOKENS, Engine
from benchmarks.race.models import CONFIGS, seed_uneven_weights


class Run(NamedTuple):
    engine: str
    config: dict[str, Any] = CONFIGS["dsv32"]
    options: dict[str, Any] | None = None


RUNS = {
    "stock": Run("stock"),
    "ours": Run("ours"),
    # Without torch.compile, the engine runs more native kernels of its own.
    "ours-fp8-mtp": Run(
        "ours",
        CONFIGS["dsv32"] | {"num_nextn_predict_layers": 1},
        {
            "kv_cache_dtype": "fp8_ds_mla",
            "speculative_config": {"method": "mtp", "num_speculative_tokens": 1},
            "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2, 64]},
        },
    ),
}
# Each batch's prompt lengths and new tokens. Some pass the top-k, and the last mixes decode with a second chunk.
# Each decode step has a captured size. One runner pads a batch only for its graph, and other tiles round differently.
AUDITED = (((3000,), 4), ((2500, 2100, *range(3, 210, 7)), 4), ((8000, 3000), 2))
_RECORDED = ((PREFILL_TOKENS,), (64,) * 256, (1,), (20,) * 8)
_NEW_TOKENS = 4


@contextlib.contextmanager
def _without_graphs() -> Iterator[None]:
    """For each of the engine's two model runners."""
    from vllm.compilation.cuda_graph import CUDAGraphWrapper
    from vllm.v1.worker.gpu.cudagraph_utils import CudaGraphManager

    with (
        mock.patch.object(CUDAGraphWrapper, "__call__", lambda self, *args, **kwargs: self.runnable(*args, **kwargs)),
        mock.patch.object(CudaGraphManager, "_graphs_captured", property(lambda _: False), create=True),
    ):
        yield


def witness(folder: Path, name: str) -> None:
    import triton
    import vllm

    run, launched = RUNS[name], set[str]()
    (folder / name).mkdir()
    (folder / name / "config.json").write_text(json.dumps(run.config))
    with record.noting_launches(launched):
        options = {"kv_cache_memory_bytes": 2 << 30, **(run.options or {})}
        engine = Engine(folder / name, seed_uneven_weights, **options)
    with record.noting_launches(launched):
        batches = [(engine.prompts(*lengths), tokens) for lengths, tokens in AUDITED]
        replayed = [engine.complete(*batch) for batch in batches]
        for lengths in _RECORDED:
            engine.complete(engine.prompts(*lengths), _NEW_TOKENS, temperature=1, top_k=50, top_p=0.9)
        engine.score()
    versions = {"vllm": vllm.__version__, "triton": triton.__version__}
    kernels = record.compiled_under(Path(os.environ["VLLM_CACHE_ROOT"]))
    made = record.Record(versions, torch.cuda.get_arch_list(), run.config, sorted(launched), kernels)
    record.write(folder / f"{name}.record", {name: made})

    audit = Audit()
    with _without_graphs(), audit.watching():
        audited = [engine.complete(*batch) for batch in batches]
    gaps = [(torch.tensor(one) - torch.tensor(other)).abs().max() for one, other in zip(replayed, audited, strict=True)]
    result = {"findings": audit.findings(), "graph_gaps": list(map(float, gaps))}
    (folder / f"{name}.json").write_text(json.dumps(result))


if __name__ == "__main__":
    witness(Path(sys.argv[1]), sys.argv[2])
