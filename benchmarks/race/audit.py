"""Hold the layers that the plug-in runs inside a live engine against float64, with activations that are not quantised.

Each call's own inputs are used, so no error builds up from layer to layer. A few of its tokens are checked.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch

KINDS = ("linear", "experts", "indexer", "attention")

_TOKENS = 5
_BLOCK, _LATENT = 128, 512
_FP8 = torch.float8_e4m3fn
_ROUNDING = 1 / 128  # Of a 16-bit result, or of the softmax's weights.
_PRODUCT = 0.005  # Of the root of a sum's squared terms. Tokens in FP8 would be off by 0.027 of it on average.
_EXPERT = 0.025  # Likewise, after four roundings to 16 bits. With FP8 it would be 0.045.
_LOGIT = 0.001  # Of the sum of a logit's terms' sizes.


class Finding(NamedTuple):
    tokens: list[int]  # In each batch that was checked.
    worst: float  # The largest error, as a share of what is allowed.


def dequantise(weight: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    n, k = weight.shape
    return weight.double() * scales.double().repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)[:n, :k]


def linear_error(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> float:
    x = x.double()
    return _share(out, x @ weight.T, _PRODUCT * (x.square() @ weight.square().T).sqrt())


def experts_error(out: torch.Tensor, x: torch.Tensor, routed: list[tuple[float, torch.Tensor, torch.Tensor]]) -> float:
    """For one token. `routed` has the router's weight, w13 and w2 of each of its experts."""
    exact, squares = torch.zeros_like(x, dtype=torch.float64), torch.zeros_like(x, dtype=torch.float64)
    for weight, w13, w2 in routed:
        gate, up = (w13 @ x.double()).chunk(2)
        activated = torch.nn.functional.silu(gate) * up * weight
        exact, squares = exact + w2 @ activated, squares + w2.square() @ activated.square()
    return _share(out, exact, _EXPERT * squares.sqrt())


def selection_error(is_chosen: torch.Tensor, q: torch.Tensor, weights: torch.Tensor, keys: torch.Tensor) -> float:
    """By how much the best key that was left out beats the worst that was chosen."""
    if is_chosen.all():
        return 0.0
    scores, weights = (q.double() @ keys.T).relu(), weights.double()
    logits, sizes = weights @ scores, weights.abs() @ scores
    return float((logits[~is_chosen].max() - logits[is_chosen].min()).clamp(min=0) / (_LOGIT * sizes.max()))


def attention_error(out: torch.Tensor, q: torch.Tensor, rows: torch.Tensor, scale: float) -> float:
    weights, values = (q.double() @ rows.T * scale).softmax(1), rows[:, :_LATENT]
    return _share(out, weights @ values, _ROUNDING * (weights @ values.abs()))


def _share(out: torch.Tensor, exact: torch.Tensor, slack: torch.Tensor) -> float:
    allowed = (_ROUNDING * exact.abs() + slack).clamp(min=torch.finfo(torch.float64).tiny)
    return float(((out.double() - exact).abs() / allowed).max())


def _live_tokens() -> int:
    """The batch's later rows are padding, and may hold anything."""
    from anygemm.engines.vllm.sparse_releases import forward_context

    layers = forward_context().attn_metadata.values()
    return int(next(each for each in layers if hasattr(each, "req_id_per_token")).query_start_loc.max())


def _sample(tokens: int) -> list[int]:
    return sorted({(tokens - 1) * index // (_TOKENS - 1) for index in range(_TOKENS)})


def _index_keys(pages: torch.Tensor) -> torch.Tensor:
    """A page has its keys' FP8 codes, and then an FP32 scale for each."""
    size = pages.shape[2] - torch.float32.itemsize
    codes, scales = (part.contiguous() for part in pages.flatten(1).tensor_split([pages.shape[1] * size], 1))
    return codes.view(_FP8).double().view(-1, size) * scales.view(torch.float32).double().view(-1, 1)


def _latent_rows(slots: torch.Tensor) -> torch.Tensor:
    """A record of the FP8 cache has codes, their FP32 scales, and the rotated part in BF16."""
    if slots.dtype != torch.uint8:
        return slots.double()
    ends = [_LATENT, _LATENT + _LATENT // _BLOCK * torch.float32.itemsize]
    codes, scales, rotated = (part.contiguous() for part in slots.tensor_split(ends, 1))
    latent = codes.view(_FP8).double() * scales.view(torch.float32).double().repeat_interleave(_BLOCK, 1)
    return torch.cat([latent, rotated.view(torch.bfloat16).double()], 1)


class Audit:
    """For a model in block FP8 on one rank. A CUDA graph's replay runs no Python, and so is not seen."""

    def __init__(self) -> None:
        self._tokens: dict[str, set[int]] = collections.defaultdict(set)
        self._errors: dict[str, list[float]] = collections.defaultdict(list)
        self._indexer_call: Any = None  # Until the attention that follows it.

    def findings(self) -> dict[str, Finding]:
        """A NaN comes out as the worst error."""
        worst = {kind: float(torch.tensor(errors).max()) for kind, errors in self._errors.items()}
        return {kind: Finding(sorted(self._tokens[kind]), worst[kind]) for kind in worst}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        from anygemm.engines.vllm import attention_backend, experts_method, indexer_op, linear_op

        watched: tuple[tuple[Any, str, Callable[..., None]], ...] = (
            (linear_op, "linear", self._linear),
            (experts_method.AnygemmMoEMethod, "apply", self._experts),
            (indexer_op, "_select", self._indexer),
            (attention_backend.AnygemmSparseImpl, "forward_mqa", self._attention),
        )
        with contextlib.ExitStack() as stack:
            for owner, name, check in watched:
                stack.enter_context(mock.patch.object(owner, name, _followed(getattr(owner, name), check)))
            yield

    def _note(self, kind: str, error: float) -> None:
        self._tokens[kind].add(_live_tokens())
        self._errors[kind].append(error)

    def _linear(self, out: torch.Tensor, x: torch.Tensor, weight: tuple[torch.Tensor, torch.Tensor], _: None) -> None:
        rows = _sample(_live_tokens())
        self._note("linear", linear_error(out[rows], x[rows], dequantise(*weight)))

    def _experts(
        self, out: torch.Tensor, _: Any, layer: Any, x: Any, topk_weights: Any, topk_ids: Any, *__: Any, **___: Any
    ) -> None:
        pairs = (layer.w13_weight, layer.w13_weight_scale_inv), (layer.w2_weight, layer.w2_weight_scale_inv)
        for row in _sample(_live_tokens()):
            routed = [
                (weight, dequantise(*(part[each] for part in pairs[0])), dequantise(*(part[each] for part in pairs[1])))
                for weight, each in zip(topk_weights[row].tolist(), topk_ids[row].tolist(), strict=True)
                if each >= 0
            ]
            self._note("experts", experts_error(out[row], x[row], routed))

    def _indexer(self, _: None, call: Any, *__: Any) -> None:
        # The engine may reuse their memory before it attends.
        self._indexer_call = call.q_quant.clone(), call.weights.clone(), call.kv_cache

    def _attention(self, result: Any, impl: Any, q: Any, cache: torch.Tensor, metadata: Any, layer: Any) -> None:
        q, page_size = torch.cat(q, 2) if isinstance(q, tuple) else q, cache.shape[1]
        ends, indexer, self._indexer_call = metadata.query_start_loc[1:], self._indexer_call, None
        for token in _sample(_live_tokens()):
            request = int((ends <= token).sum())
            positions = torch.arange(int(metadata.seq_lens[request] - ends[request]) + token + 1, device=q.device)
            pages = metadata.block_table[request].long()
            slots = pages[positions // page_size] * page_size + positions % page_size
            listed = impl.topk_indices_buffer[token].long()
            is_chosen = torch.isin(slots if layer.anygemm_as_slots else positions, listed)
            is_whole = int(is_chosen.sum()) == int((listed >= 0).sum()) == min(len(listed), len(slots))
            if indexer:
                index_q, weights, index_cache = indexer
                keys = _index_keys(index_cache[pages[: (len(slots) - 1) // page_size + 1]])[: len(slots)]
                error = selection_error(is_chosen, index_q[token], weights[token], keys) if is_whole else torch.inf
                self._note("indexer", error)
            rows = _latent_rows(cache[slots[is_chosen] // page_size, slots[is_chosen] % page_size])
            self._note("attention", attention_error(result[0][token], q[token], rows, impl.scale))


def _followed(function: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        check(result, *args, **kwargs)
        return result

    return checked
