"""`anygemm demo`."""

import functools

import torch

import anygemm
from anygemm.bench.accuracy import ExpectedProduct
from anygemm.bench.timing import default_device, rotation, time_calls
from anygemm.cli.terminal import format_time, say


def demo() -> None:
    """Quantise and multiply on the GPU, or on the CPU where there is none."""
    device = default_device()
    m, n, k = (4096, 4096, 7168) if device.type == "cuda" else (128, 512, 1024)
    generator = torch.Generator(device).manual_seed(0)
    x, weight = (torch.randn(rows, k, generator=generator, dtype=torch.bfloat16, device=device) for rows in (m, n))
    say(f"x [{m}, {k}] in FP8 blocks of 1x128, times a weight [{n}, {k}] in blocks of 128x128\n", "bold")
    a, b = anygemm.quantize(x), anygemm.quantize(weight, block=(128, 128))
    say(f"{anygemm.explain(anygemm.linear, a, b)}\n")
    y = anygemm.linear(a, b)

    unquantized = x.float() @ weight.float().T
    worst_error = ExpectedProduct(a, b).worst_error([y])
    say(f"error: {(y - unquantized).norm() / unquantized.norm():.2%} against the unquantised product")
    say(f"       against the product of the FP8 values, the worst element uses {worst_error:.0%} of its allowance")
    if worst_error > 1:
        raise anygemm.AnygemmError("demo: the result is wrong; `anygemm doctor` may say why")

    calls = [functools.partial(anygemm.linear, (s[0], s[1]), (s[2], s[3]), out=y) for s in rotation([*a, *b])]
    microseconds = time_calls({"linear": calls}, device)["linear"]
    gigaflops = 2 * m * n * k / microseconds / 1e3
    rate = f"{gigaflops / 1e3:.0f} TFLOP/s" if gigaflops >= 1e4 else f"{gigaflops:.1f} GFLOP/s"
    say(f"speed: {format_time(microseconds)} a product, {rate}")
