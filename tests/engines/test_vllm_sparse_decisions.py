"""The plug-in's decisions on sparse attention and its indexer, with no vLLM."""

import pytest
import torch

import anygemm
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.engines.vllm import sparse, warmup
from anygemm.engines.vllm.deployment import Deployment
from anygemm.engines.vllm.sparse import AttentionFacts, IndexerFacts, WindowFacts
from anygemm.engines.vllm.sparse_workloads import Attention, Indexer, WindowAttention
from anygemm.indexer.selection.functions import LOGITS_BYTES

GPU = TARGETS["sm90"]
V32 = Deployment(GPU, architecture="DeepseekV32ForCausalLM")
FP16 = V32._replace(dtype=torch.float16)
REFUSALS = {
    AttentionFacts: sparse.attention_refusal,
    WindowFacts: sparse.window_refusal,
    IndexerFacts: sparse.indexer_refusal,
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_the_reasons_that_all_kinds_share(kind):
    refusal = REFUSALS[kind]
    assert refusal(kind(V32._replace(is_offloaded=True, shares_weights=True))) is None
    assert "B200" in refusal(kind(V32._replace(gpu=TARGETS["sm100"])))
    assert "the model is not" in refusal(kind(V32._replace(architecture="OtherForCausalLM")))
    assert refusal(kind(V32, is_context_parallel=True)) == "context parallelism is on"
    assert refusal(kind(V32, user_choice="--option")) == "--option is set"


@pytest.mark.parametrize("card", ["sm80", "sm86", "sm89"])
def test_older_gpus_take_every_sparse_layer_of_v32_and_v4(card):
    v32 = V32._replace(gpu=TARGETS[card])
    v4 = v32._replace(architecture="DeepseekV4ForCausalLM")
    assert sparse.attention_refusal(AttentionFacts(v32, "fp8")) is sparse.indexer_refusal(IndexerFacts(v32)) is None
    assert sparse.window_refusal(WindowFacts(v4, 128)) is sparse.indexer_refusal(IndexerFacts(v4)) is None


@pytest.mark.parametrize(
    ("facts", "words"),
    [
        *((AttentionFacts(V32, cache), None) for cache in ("bfloat16", "fp8", "fp8_ds_mla")),
        (AttentionFacts(FP16), None),
        (AttentionFacts(FP16, "fp8"), "cache is fp8"),
        (AttentionFacts(V32, "nvfp4_ds_mla"), "nvfp4_ds_mla"),
        (AttentionFacts(V32, sizes=(512, 0)), "512 + 64"),
        (AttentionFacts(V32, other_option="sliding_window"), "sliding_window"),
        (WindowFacts(V32, 1), None),
        (WindowFacts(V32, 128), "FlashMLA"),
        (WindowFacts(FP16), "float16"),
        (IndexerFacts(V32, has_fp4_cache=True), "FP4"),
        (IndexerFacts(V32, 16384), "8192"),
    ],
)
def test_each_kinds_own_reasons(facts, words):
    refusal = REFUSALS[type(facts)](facts)
    assert refusal is None if words is None else words in refusal


@pytest.mark.parametrize(
    "workload",
    [
        Attention(8192, (16, 128), 2048, torch.bfloat16, False),
        Attention(8192, (5,), 2048, torch.bfloat16, True),
        WindowAttention(8192, 8, 128, 0),
        WindowAttention(8192, 16, 128, 1024),
    ],
    ids=str,
)
def test_attention_takes_no_slow_path(workload):
    assert warmup.slow_path(workload, GPU) is None


def test_the_indexer_stays_within_its_scratch_at_a_million_tokens():
    workload = Indexer(8192, 1024, 1, 1 << 20, 64, 128, 2048)
    with settings.scoped(target=GPU):
        explanation = anygemm.explain(workload._decode, 1024, 1, True)
    assert not explanation.warnings
    assert LOGITS_BYTES <= explanation.scratch_bytes < 1.1 * LOGITS_BYTES
