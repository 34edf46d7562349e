"""Fill DeepGEMM's cache for one weight: `python -m benchmarks.race.precompile N K`.

It compiles one kernel at a time, so stock vLLM would take longer to start dsv32 than the race waits.
"""

import importlib
import sys

import torch

DSV32_WEIGHTS = (
    (2112, 7168), (3072, 1536), (4096, 512), (7168, 2048), (8192, 1536), (4608, 7168), (7168, 2304), (512, 7168),
    (7168, 256),
)  # fmt: skip
_ROWS = (8192, 256, 32, 1, 3000, 512, 2048, 4096, 1024, 128, 64, 384, 2304)


def precompile(n: int, k: int) -> None:
    deep_gemm = importlib.import_module("vllm.third_party.deep_gemm")

    def pair(rows: int, scale_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        data = torch.zeros(rows, k, device="cuda").to(torch.float8_e4m3fn)
        return data, torch.ones(scale_rows, k // 128, device="cuda")

    for m in _ROWS:
        deep_gemm.fp8_gemm_nt(pair(m, m), pair(n, -(-n // 128)), torch.empty(m, n, device="cuda", dtype=torch.bfloat16))


if __name__ == "__main__":
    precompile(*map(int, sys.argv[1:]))
