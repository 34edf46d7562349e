"""The families of `python -m benchmarks`: those of `anygemm bench`, and the ones that only developers run."""

from anygemm.bench.case import Case
from anygemm.bench.families import FAMILIES, MOE_LAYERS
from anygemm.bench.key_cache import GatherKeys, StoreKeys
from benchmarks import scaling
from benchmarks.cold_sweep import ColdSweep
from benchmarks.host_time import HostTime
from benchmarks.moe_group import MoeInGroup
from benchmarks.moe_steps import Activate, Permute, Unpermute
from benchmarks.quantization import Quantization
from benchmarks.random_shapes import draw_cases
from benchmarks.replay import EngineReplay

ONLY_WHEN_NAMED = ("random", "scaling", "cold-sweep", "replay")  # They take minutes, or need much memory.


def all_families(seed: int = 0) -> dict[str, list[Case]]:
    """`seed` draws the shapes of the family `random`."""
    return FAMILIES | {
        "moe-group": [MoeInGroup(*shape) for shape in MOE_LAYERS],
        "moe-steps": [
            Permute(4096, 256, 8, 7168),
            *(Activate(4096, 256, 8, 2048, kind) for kind in ("row_experts", "ends", "counts")),
            Unpermute(4096, 256, 8, 7168),
        ],
        "key-cache": [StoreKeys(1, 8192), StoreKeys(16, 16384), GatherKeys(1, 65536), GatherKeys(64, 8192)],
        "quantize": [
            *(Quantization(*shape, (1, 128)) for shape in ((4096, 7168), (16384, 2048), (16384, 7168))),
            *(Quantization(*shape, (128, 128)) for shape in ((4096, 7168), (24576, 1536), (7168, 16384))),
        ],
        "host-time": [HostTime(32, 4096, 7168), HostTime(4096, 4096, 7168)],
        "random": draw_cases(seed),
        "scaling": scaling.CASES,
        "cold-sweep": [ColdSweep(16384, 4096, 7168)],
        "replay": [EngineReplay("vLLM"), EngineReplay("SGLang")],
    }
