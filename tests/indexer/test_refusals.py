"""Bad arguments, and the calls that work but miss their device's tuned path."""

import logging

import pytest
import torch

import anygemm
from anygemm.core.device import TARGETS
from anygemm.runtime import operation
from indexing import assert_paged, random_paged, random_prefill
from oracle import FP8
from planning import empty, plan, plan_paged_logits, plan_prefill_logits

CPU = torch.device("cpu")
PREFILL = random_prefill([(0, 9)] * 4, 20, CPU, heads=3, head_size=16)
PAGED = random_paged([[9, 9]] * 2, CPU, heads=3, head_size=16, page_size=5)  # A row of its table has 15 keys.
DATA, SCALES = PREFILL.keys
WORDS = torch.zeros(4, 3, dtype=torch.int32)
LOGITS, INDICES = torch.full((4, 20), 7.0), torch.full((4, 5), 7, dtype=torch.int32)

GOOD_CALLS = {
    "indexer_logits": {**PREFILL._asdict(), "out": LOGITS},
    "paged_indexer_logits": {**PAGED._asdict(), "max_length": 20, "out": LOGITS},
    "select_topk": {"logits": LOGITS, "k": 5, "starts": PREFILL.starts, "ends": PREFILL.ends, "out": INDICES},
    "indexer_topk": {**PREFILL._asdict(), "k": 5, "out": INDICES},
    "paged_indexer_topk": {**PAGED._asdict(), "k": 5, "out": INDICES},
}

BAD_BOUNDS = {
    "starts to have dtype torch.int32 or torch.int64, got torch.float32": {"starts": PREFILL.starts.float()},
    r"starts to have shape \[4\].* got \[3\]": {"starts": PREFILL.starts[:3]},
    r"ends to have shape \[4\].* got \[4, 1\]": {"ends": PREFILL.ends[:, None]},
    "ends to have dtype .* got torch.int16": {"ends": PREFILL.ends.short()},
    "ends to be a tensor, got int": {"ends": 9},
    "ends to be on cpu .* got meta": {"ends": PREFILL.ends.to("meta")},
}
BAD_QUERIES = {
    "q to have dtype torch.float8_e4m3fn, got torch.bfloat16": {"q": PREFILL.q.bfloat16()},
    "q to have dtype .* got torch.float8_e5m2": {"q": PREFILL.q.view(torch.float8_e5m2)},
    "q to be a pair .* got 3 items": {"q": (PREFILL.q, None, None)},
    "q to be FP8, or a pair of FP4 data and MX scales, got torch.int8 with no": {"q": PREFILL.q.view(torch.int8)},
    "weights to have dtype .* got torch.float64": {"weights": PREFILL.weights.double()},
    r"weights to have shape \[4, 3\] .* got \[3, 4\]": {"weights": PREFILL.weights.T},
    "weights to be a tensor, got NoneType": {"weights": None},
    "max_length to be an integer from 0 .* got -1": {"max_length": -1},
    "max_length to be an integer .* got 2.5": {"max_length": 2.5},
    "max_length to be an integer .* got 2147483648": {"max_length": 1 << 31},
    "max_length to be an integer .* got tensor": {"max_length": torch.tensor(20)},
}
BAD_PREFILLS = {
    r"q to have shape \[queries, heads, head size\], got \[2, 2, 3, 16\]": {"q": PAGED.q},
    r"q to have the keys' head size of 16, got shape \[4, 3, 8\]": {"q": PREFILL.q[..., :8]},
    "keys to be a pair .* got Tensor": {"keys": DATA},
    "keys to be a pair .* got 3 items": {"keys": (DATA, SCALES, None)},
    "data of keys to have dtype .* got torch.float8_e4m3fnuz": {"keys": (DATA.view(torch.float8_e4m3fnuz), SCALES)},
    r"data of keys to have shape \[keys, head size\], got \[20, 1, 16\]": {"keys": (DATA[:, None], SCALES)},
    "scales of keys to have dtype .* got torch.float16": {"keys": (DATA, SCALES.half())},
    r"scales of keys to be one for each key, \[20\], got \[20, 2\]": {"keys": (DATA, torch.ones(20, 2))},
    r"keys to have at most \d+ rows": {"keys": (DATA[:1].expand(1 << 31, -1), SCALES[:1].expand(1 << 31))},
    "scales of q to be a tensor, got float": {"q": (PREFILL.q, 1.0)},
    "scales of q .* FP32 scale belongs in weights": {"q": (PREFILL.q, PREFILL.weights[..., None])},
    r"scales of q .* int32 of shape \[4, 3\], .* got torch.int32 of \[4, 3, 1\]": {"q": (PREFILL.q, WORDS[..., None])},
    r"scales of q .* UE8M0 of shape \[4, 3, 1\], got torch.uint8 of \[4, 3\]": {"q": (PREFILL.q, WORDS.byte())},
    "q to have a head size of at most 128, .* got 160": {"q": (torch.ones(4, 3, 80, dtype=torch.uint8), WORDS)},
    "scales of keys to be MX scales.* got torch.float32": {"q": (PREFILL.q, WORDS)},
    "scales of keys .* unless q has MX scales too, got torch.int32": {"keys": (DATA, SCALES.int())},
    "data of keys to be FP4 like q, got torch.float8_e4m3fn": {"q": (PREFILL.q.view(torch.int8), WORDS)},
    "data of keys to have dtype .* like q, got torch.uint8": {"keys": (DATA.view(torch.uint8), SCALES)},
    "starts to be a tensor, got NoneType": {"starts": None},
}
BAD_PAGES = {
    r"q to have shape \[requests, queries, heads, head size\], got \[4, 3, 16\]": {"q": PREFILL.q},
    r"q to have the keys' head size of 16, got shape \[2, 2, 3, 8\]": {"q": PAGED.q[..., :8]},
    "q to have the keys' head size of 32, in 16 bytes": {"q": (PAGED.q.view(torch.int8)[..., :8], WORDS.view(2, 2, 3))},
    r"scales of q .* int32 of shape \[2, 2, 3\]": {"q": (PAGED.q, WORDS)},
    "cache to have dtype torch.uint8, got torch.float8_e4m3fn": {"cache": PAGED.cache.view(FP8)},
    r"cache to have shape .* got \[6, 100\]": {"cache": PAGED.cache.flatten(1)},
    r"cache to have shape .* got \[6, 5, 2, 20\]": {"cache": PAGED.cache.repeat(1, 1, 2, 1)},
    r"cache to have shape .* got \[6, 5, 1, 4\]": {"cache": PAGED.cache[..., :4]},
    "cache to have pages of at least 1 key": {"cache": PAGED.cache[:, :0]},
    "cache to be contiguous within each page": {"cache": PAGED.cache[:, ::2]},
    "lengths to have dtype .* got torch.float32": {"lengths": PAGED.lengths.float()},
    r"lengths to have shape \[2, 2\] or \[2\], got \[4\]": {"lengths": PAGED.lengths.flatten()},
    r"lengths to have shape .* got \[2, 1\]": {"lengths": PAGED.lengths[:, :1]},
    "page_table to have dtype .* got torch.uint8": {"page_table": PAGED.page_table.byte()},
    r"page_table to have shape \[requests, pages\], got \[3\]": {"page_table": PAGED.page_table[0]},
    r"page_table to have 2 rows like q, got shape \[1, 3\]": {"page_table": PAGED.page_table[:1]},
    r"keys of a row of page_table, to have at most \d+": {
        "page_table": PAGED.page_table[:, :1].expand(-1, 1 << 30),
        "max_length": None,
    },
}
BAD_LOGITS = {
    r"out to have shape \[4, 20\], got \[4, 256\]": {"out": torch.ones(4, 256)},
    r"out to have shape \[4, 9\], got \[4, 20\]": {"max_length": 9},
    "out to have dtype .* got torch.float64": {"out": LOGITS.double()},
    "out to have dtype torch.bfloat16, got torch.float32": {"out_dtype": torch.bfloat16},
    "out_dtype.* got torch.int32": {"out": None, "out_dtype": torch.int32},
    "out to have its own memory": {"out": torch.ones(20).expand(4, 20)},
    "out to need no gradient": {"out": torch.ones(4, 20, requires_grad=True)},
    "fill to be True or False, got 'yes'": {"fill": "yes"},
}
BAD_SELECTIONS = {
    "k to be an integer from 0 to 8192, got 8193": {"k": 8193},
    "k to be an integer .* got -1": {"k": -1},
    "k to be an integer .* got None": {"k": None},
    "k to be an integer .* got nan": {"k": torch.nan},
    r"out to have shape \[4, 6\], got \[4, 5\]": {"k": 6},
    "out to have dtype torch.int32, got torch.int64": {"out": INDICES.long()},
    "out to have its own memory": {"out": INDICES[:1].expand(4, 5)},
}
BAD_MATRICES = {
    "logits to have dtype .* got torch.float64": {"logits": LOGITS.double()},
    r"logits to have shape \[rows, columns\], got \[20\]": {"logits": LOGITS[0]},
    r"logits to have at most \d+ rows and columns": {"logits": LOGITS[:, :1].expand(4, 1 << 31)},
}
BAD_FLAG = {"as_slots to be True or False, got 2": {"as_slots": 2}}
BAD_SLOTS = {
    "number of slots to be an integer": {"cache": PAGED.cache[:1].expand(1 << 29, -1, -1, -1), "as_slots": True}
}
BAD_CALLS = {
    "indexer_logits": BAD_QUERIES | BAD_PREFILLS | BAD_BOUNDS | BAD_LOGITS,
    "paged_indexer_logits": BAD_QUERIES | BAD_PAGES | BAD_LOGITS,
    "select_topk": BAD_MATRICES | BAD_BOUNDS | BAD_SELECTIONS,
    "indexer_topk": BAD_QUERIES | BAD_PREFILLS | BAD_BOUNDS | BAD_SELECTIONS | BAD_FLAG,
    "paged_indexer_topk": BAD_QUERIES | BAD_PAGES | BAD_SELECTIONS | BAD_FLAG | BAD_SLOTS,
}


@pytest.mark.parametrize(("name", "message"), [(name, message) for name in BAD_CALLS for message in BAD_CALLS[name]])
def test_a_bad_argument_is_named_and_nothing_is_written(name, message):
    function, good = getattr(anygemm, name), GOOD_CALLS[name]
    function(**good | {"out": good["out"].clone()})  # A cached plan must not let a bad call through.
    out = good["out"].clone()
    with pytest.raises(anygemm.ArgumentError, match=f"^{name}: expected (the )?.*{message}"):
        function(**good | {"out": out} | BAD_CALLS[name][message])
    assert (out == 7).all()


@pytest.mark.parametrize("target", TARGETS)
def test_the_shapes_that_engines_send_take_one_tuned_launch(target):
    plans = [plan_prefill_logits(rows, heads, target=target) for rows in (1, 4096) for heads in (1, 16, 24, 64, 256)]
    plans += [plan_paged_logits(queries, heads, target=target) for queries in (1, 3, 6, 17) for heads in (16, 64)]
    plans += [plan_paged_logits(1, 64, 64, page_size, target=target) for page_size in (4, 16, 48, 256)]
    for planned in plans:
        assert planned.backend == ("hopper" if target == "sm90" else "portable")
        assert (planned.slow_paths, len(planned.steps), planned.buffers) == ([], 1, list(planned.results))


def test_strided_weights_scales_bounds_and_out_stay_on_the_tuned_path():
    keys, bounds = (empty(99, 128, dtype=FP8), empty(99, 3)[:, 1]), empty(8, 2, dtype=torch.int64).unbind(1)
    planned = plan(
        anygemm.indexer_logits, empty(8, 64, 128, dtype=FP8), keys, empty(64, 8).T, *bounds, out=empty(99, 8).T
    )
    assert (planned.backend, planned.slow_paths, len(planned.steps)) == ("hopper", [], 1)


@pytest.mark.parametrize(
    ("heads", "head_size", "page_size", "reason"),
    [
        (300, 128, 64, "300 heads of 128 do not fit"),
        (64, 192, 64, "64 heads of 192 do not fit"),
        (64, 128, 2, "pages of a multiple of 4 keys"),
        (64, 100, 64, "head size aligned to 16 bytes"),
    ],
)
def test_hopper_says_what_it_leaves_to_the_portable_kernel(heads, head_size, page_size, reason):
    planned = plan_paged_logits(1, heads, head_size, page_size)
    (warning,) = planned.slow_paths
    assert planned.backend == "portable"
    assert reason in warning
    assert plan_paged_logits(1, heads, head_size, page_size, target="sm80").slow_paths == []


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_a_copy_of_queries_or_keys_is_a_slow_path(target):
    q, keys = empty(8, 128, 64, dtype=FP8).mT, (empty(128, 99, dtype=FP8).T, empty(99))
    bounds = empty(8, dtype=torch.int32)
    warnings = plan(anygemm.indexer_topk, q, keys, empty(8, 64), bounds, bounds, 5, target=target).slow_paths
    assert sorted(warning.partition(" are not contiguous")[0] for warning in warnings) == [
        "the rows of keys",
        "the rows of q",
    ]


def test_an_unaligned_cache_warns_once_and_strict_mode_refuses_it(caplog):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    call, out = random_paged([[3, 4]], device, offset=1), torch.full((2, 128), 7.0, device=device)
    operation.warn_once.cache_clear()
    operation._programs.clear()
    with anygemm.override(backend="portable"), caplog.at_level(logging.WARNING, "anygemm"):
        for max_length in (128, 100):
            assert_paged(anygemm.paged_indexer_logits(*call, max_length=max_length), call, None, max_length)
        (message,) = caplog.messages
        assert message.startswith("paged_indexer_logits: the cache's keys are misaligned")
        assert "Align the cache" in message
        with anygemm.override(strict=True):
            with pytest.raises(anygemm.SlowPathError, match=r"^paged_indexer_logits: .*misaligned"):
                anygemm.paged_indexer_logits(*call, out=out)
            with pytest.raises(anygemm.SlowPathError, match=r"^paged_indexer_topk: .*misaligned"):
                anygemm.paged_indexer_topk(*call, 5)
    assert (out == 7).all()
