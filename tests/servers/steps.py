"""What an engine's runner does around a sparse model's forward pass: caches, pages, and metadata from its builders."""

import contextlib
import itertools
import sys
from typing import NamedTuple

import torch

import anygemm
from servers.ranks import DEVICE, PACKAGE, engine

PAGE_SIZE, REQUESTS, REQUEST_PAGES = 64, 6, 8


class Span(NamedTuple):
    """The tokens of one request in a step."""

    request: int
    start: int
    end: int


PADDING = Span(0, 0, 0)


def cache_spec(layer, config):
    """None for a layer with no cache."""
    if hasattr(layer, "get_kv_cache_config"):
        return getattr(layer.get_kv_cache_config(config), "spec", None)
    return layer.get_kv_cache_spec(config)


class Runner:
    """Each request has its own pages, in random order. A slot that no token has written holds NaN."""

    page_size, request_pages = PAGE_SIZE, REQUEST_PAGES

    def __init__(self, config, seed=0, names=None, compression=1):
        self.config, base = config, engine("model_executor.layers.attention_layer_base").AttentionLayerBase
        config.cache_config.block_size = PAGE_SIZE * compression
        context = config.compilation_config.static_forward_context
        self.layers = {name: context[name] for name in names or context if isinstance(context[name], base)}
        order = torch.randperm(REQUESTS * self.request_pages, generator=torch.Generator().manual_seed(seed))
        self.table = (order + 1).int().view(REQUESTS, -1)
        self.builders = {name: self._set_up(name, layer) for name, layer in self.layers.items()}
        self._inputs = {}

    def _set_up(self, name, layer):
        spec = cache_spec(layer, self.config)
        pages = torch.full((1 + self.table.numel(), spec.page_size_bytes), 0xFF, dtype=torch.uint8, device=DEVICE)
        slots, slot_bytes = self._page_shape(layer, spec)
        layer.kv_cache = pages[:, : slots * slot_bytes].unflatten(1, (slots, -1)).view(spec.dtype)
        builder = layer.get_attn_backend().get_builder_cls()
        width = (
            {"block_table_width": self.request_pages} if getattr(builder, "requires_block_table_width", False) else {}
        )
        return builder(spec, [name], self.config, DEVICE, **width)

    def _page_shape(self, layer, spec):
        return PAGE_SIZE, getattr(layer, "head_dim", spec.page_size_bytes // PAGE_SIZE)  # An indexer's may be padded.

    def slots(self, request, positions, page_size=None):
        size = page_size or self.page_size
        return self.table[request, positions // size].long() * size + positions % size

    def _input(self, name, values):
        """At the same address in each step of one shape, as a graph needs."""
        return self._inputs.setdefault((name, values.shape), torch.empty_like(values, device=DEVICE)).copy_(values)

    @contextlib.contextmanager
    def step(self, spans, padded_tokens=0):
        """Gives the tokens' positions."""
        counts = [span.end - span.start for span in spans]
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        lengths = torch.tensor([span.end for span in spans], dtype=torch.int32)
        positions = [torch.arange(span.start, span.end) for span in spans]
        slots = [self.slots(span.request, each) for span, each in zip(spans, positions, strict=True)]
        slots = self._input("slots", torch.cat([*slots, torch.full((padded_tokens,), -1)]))
        positions = self._input("positions", torch.cat([*positions, torch.zeros(padded_tokens, dtype=torch.int64)]))
        common = engine("v1.attention.backend").CommonAttentionMetadata(
            query_start_loc=self._input("starts", starts),
            query_start_loc_cpu=starts,
            seq_lens=self._input("lengths", lengths),
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=len(spans),
            num_actual_tokens=len(slots),
            max_query_len=max(counts),
            max_seq_len=int(lengths.max()),
            block_table_tensor=self._input("table", self.table[[span.request for span in spans]]),
            slot_mapping=slots,
            positions=positions,
        )
        self.metadata = {name: builder.build(0, common) for name, builder in self.builders.items()}
        mappings = dict.fromkeys(self.layers, slots)
        with engine("forward_context").set_forward_context(self.metadata, self.config, slot_mapping=mappings):
            yield positions


def replace_cache_kernels(patch):
    """With no GPU, PyTorch and our reference back end stand in for the engine's CUDA kernels on its caches."""

    def store_latent(latent, rope, cache, slots, kv_cache_dtype, *_, **__):
        rows = torch.cat([latent, rope], 1)[: len(slots)]
        if kv_cache_dtype == "fp8_ds_mla":
            anygemm.store_latent(rows, cache, slots)
        else:
            cache.flatten(0, 1)[slots[slots >= 0]] = rows[slots >= 0]

    def gather_keys(cache, data, scales, table, starts):
        anygemm.gather_keys(cache, table, starts, out=(data, scales.view(torch.float32)))

    kernels = {
        "concat_and_cache_mla": store_latent,
        "cp_gather_indexer_k_quant_cache": gather_keys,
        "indexer_k_quant_and_cache": lambda *tensors: anygemm.store_keys(*tensors[:3], power_of_two=True),
    }
    for name, kernel in kernels.items():
        patch.setattr(engine("_custom_ops"), name, kernel)
    patch.setattr(type(engine("platforms").current_platform), "is_arch_support_pdl", lambda _: False)
    patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for name, module in list(sys.modules.items()):
        if name.startswith(PACKAGE) and "PIN_MEMORY" in vars(module):
            patch.setattr(module, "PIN_MEMORY", False)
