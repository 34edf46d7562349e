"""Random inputs. Experts' weights and caches take gigabytes, so they are drawn in FP8 rather than quantised."""

import functools
from collections.abc import Sequence

import torch

from anygemm.bench.accuracy import as_integers
from anygemm.compat import get_mn_major_tma_aligned_tensor, transform_sf_into_required_layout
from anygemm.core.dtypes import FP4, FP8, UE8M0
from anygemm.core.formats import Quantized
from anygemm.core.integers import ceil_div
from anygemm.formats.functions import quantize
from anygemm.formats.records import FP8_MAX, MX_BLOCK
from anygemm.gemm.preparation import prepare

HEAD_SIZE = 128
PAGE_SIZE = 64

# Quantised normal values reach the maximum at about four deviations. Uniform random bytes would make the GPU
# draw a different amount of power, and so run at a different clock.
_DEVIATION = FP8_MAX / 4
_CHUNK_ELEMENTS = 1 << 26  # Bounds the BF16 temporary.


def random_activations(shape: Sequence[int], generator: torch.Generator) -> Quantized:
    """Values of about 1 in blocks of 1x128, with column-major aligned scales."""
    scales = _random_scales((*shape[:-1], ceil_div(shape[-1], 128)), 1, generator)
    return Quantized(_random_fp8(shape, generator), get_mn_major_tma_aligned_tensor(scales))


def random_weights(experts: int, n: int, k: int, generator: torch.Generator) -> Quantized:
    """In blocks of 128x128, scaled so that products are about 1, where an activation function is not linear."""
    scales = _random_scales((experts, ceil_div(n, 128), ceil_div(k, 128)), k**-0.5, generator)
    return Quantized(_random_fp8((experts, n, k), generator), scales)


def random_scaled_rows(rows: int, k: int, generator: torch.Generator) -> Quantized:
    """Values of about 1, with one scale for each row."""
    return Quantized(_random_fp8((rows, k), generator), _random_scales((rows, 1), 1, generator))


def random_exact_tokens(tokens: int, k: int, generator: torch.Generator) -> torch.Tensor:
    """BF16 of about 1 that loses nothing in FP8, so that one result is right whether a library quantises it or not."""
    codes = _random_fp8((tokens, k), generator).bfloat16()
    codes[:, ::MX_BLOCK] = codes[:, ::MX_BLOCK].sign().add_(0.5).sign_() * FP8_MAX  # Every block gets the same scale.
    return codes / 128


def random_mxfp4(experts: int, n: int, k: int, generator: torch.Generator) -> Quantized:
    """As a checkpoint holds it."""
    return _random_fp4(experts, n, k, UE8M0, generator)


def random_nvfp4(experts: int, n: int, k: int, generator: torch.Generator) -> Quantized:
    """Prepared, with a global scale for each expert."""
    return Quantized(*prepare(_random_fp4(experts, n, k, FP8, generator)))


def random_fp4_weights(experts: int, n: int, k: int, generator: torch.Generator) -> Quantized:
    """`random_mxfp4`, with the scales laid out as engines load them."""
    data, scales = random_mxfp4(experts, n, k, generator)
    return Quantized(data, transform_sf_into_required_layout(scales.view(torch.uint8), n, k, (1, MX_BLOCK), experts))


def random_queries(rows: int, heads: int, generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """The indexer's queries, and their heads' weights of either sign."""
    weights = random_bf16((rows, heads), generator) * _random_scales((rows, heads), 1, generator)
    return _random_fp8((rows, heads, HEAD_SIZE), generator), weights


def random_keys(count: int, generator: torch.Generator) -> Quantized:
    return Quantized(_random_fp8((count, HEAD_SIZE), generator), _random_scales((count,), 1, generator))


def random_pages(lengths: Sequence[int], generator: torch.Generator) -> tuple[torch.Tensor, torch.Tensor]:
    """A cache with just the pages that requests of these lengths need, and a page table in shuffled order."""
    counts = [ceil_div(length, PAGE_SIZE) for length in lengths]
    pages = sum(counts)
    parts = [part.view(torch.uint8).view(pages, -1) for part in random_keys(pages * PAGE_SIZE, generator)]
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    page_table = torch.nn.utils.rnn.pad_sequence(list(order.split(counts)), batch_first=True)
    return torch.cat(parts, dim=1).view(pages, PAGE_SIZE, 1, -1), page_table.to(generator.device)


def random_bf16(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=generator.device)


def random_topk_weights(tokens: int, top_k: int, generator: torch.Generator) -> torch.Tensor:
    weights = torch.rand(tokens, top_k, generator=generator, device=generator.device) + 0.5
    return weights / weights.sum(1, keepdim=True)


@functools.lru_cache(maxsize=8)
def uniform_routing(tokens: int, experts: int, top_k: int) -> torch.Tensor:
    """Distinct int32 experts for each token. They are drawn on the CPU, so that every device gets the same."""
    scores = torch.rand(tokens, experts, generator=torch.Generator().manual_seed(0))
    return scores.topk(top_k).indices.int()


def routed_counts(tokens: int, experts: int, top_k: int) -> list[int]:
    """Each expert's rows under `uniform_routing`."""
    return uniform_routing(tokens, experts, top_k).flatten().bincount(minlength=experts).tolist()


def varied_counts(experts: int, mean: int) -> list[int]:
    """Counts that are each within 30% of the mean."""
    factors = 0.7 + 0.6 * torch.rand(experts, generator=torch.Generator().manual_seed(0))
    return (factors * mean).round().int().tolist()


def _random_fp8(shape: Sequence[int], generator: torch.Generator) -> torch.Tensor:
    data = torch.empty(shape, dtype=FP8, device=generator.device)
    for chunk in data.view(-1).split(_CHUNK_ELEMENTS):
        chunk.copy_(random_bf16(chunk.shape, generator).mul_(_DEVIATION).clamp_(-FP8_MAX, FP8_MAX))
    return data


def _random_fp4(experts: int, n: int, k: int, scale_dtype: torch.dtype, generator: torch.Generator) -> Quantized:
    """Of normal values whose rows differ up to threefold."""
    data, scales = [], []
    for _ in range(experts):
        sizes = _random_scales((n, 1), _DEVIATION * k**-0.5, generator)
        pair = quantize(random_bf16((n, k), generator) * sizes, dtype=FP4, scale_dtype=scale_dtype)
        data.append(as_integers(pair.data))
        scales.append(as_integers(pair.scales))
    return Quantized(torch.stack(data), torch.stack(scales).view(pair.scales.dtype))


def _random_scales(shape: Sequence[int], magnitude: float, generator: torch.Generator) -> torch.Tensor:
    return (torch.rand(shape, generator=generator, device=generator.device) + 0.5) * (magnitude / _DEVIATION)
