"""`anygemm demo`."""

import functools
from collections.abc import Sequence

import torch

import anygemm
from anygemm.bench.accuracy import ExpectedProduct
from anygemm.bench.moe import Moe
from anygemm.bench.timing import Call, default_device, rotation, time_calls
from anygemm.cli.terminal import format_time, say


def demo() -> None:
    """Run a product and a MoE layer on the GPU, or on the CPU where there is none."""
    device = default_device()
    _show_product(device)
    _show_layer(device)


def _show_product(device: torch.device) -> None:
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
    _stop_if_wrong(worst_error)

    calls = [functools.partial(anygemm.linear, (s[0], s[1]), (s[2], s[3]), out=y) for s in rotation([*a, *b])]
    _show_speed("product", calls, 2 * m * n * k, device)


def _show_layer(device: torch.device) -> None:
    layer = Moe(4096, 64, 64, 8, 2048, 768) if device.type == "cuda" else Moe(64, 8, 8, 2, 512, 256)
    experts = f"{layer.top_k} of {layer.experts} FP8 experts of intermediate size {layer.intermediate}"
    say(f"\nA MoE layer: x [{layer.tokens}, {layer.hidden}] in BF16, each token through {experts}\n", "bold")
    operands = layer.operands(device)
    call = layer.bind(operands)
    say(f"{anygemm.explain(call)}\n")
    y = call()

    expected, checked = layer.expected(operands), y[layer.checked_tokens]
    error = (checked - expected.exact).norm() / expected.exact.norm()
    say(f"error: {error:.2%} against the layer in FP32 on the same FP8 inputs, over {len(checked)} tokens")
    _stop_if_wrong(expected.worst_error([checked]))
    _show_speed("layer", [layer.bind(inputs, y) for inputs in rotation(operands)], layer.work.operations, device)


def _stop_if_wrong(worst_error: float) -> None:
    if worst_error > 1:
        raise anygemm.AnygemmError("demo: the result is wrong; `anygemm doctor` may say why")


def _show_speed(name: str, calls: Sequence[Call], operations: int, device: torch.device) -> None:
    microseconds = time_calls({name: calls}, device)[name]
    gigaflops = operations / microseconds / 1e3
    rate = f"{gigaflops / 1e3:.0f} TFLOP/s" if gigaflops >= 1e4 else f"{gigaflops:.1f} GFLOP/s"
    say(f"speed: {format_time(microseconds)} a {name}, {rate}")
