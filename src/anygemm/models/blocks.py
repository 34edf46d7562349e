"""The layers of each kind of attention and feed-forward block, fused and split as vLLM and SGLang do it.

Modules have transformers' names.
"""

import itertools
from collections.abc import Iterator, Sequence

from anygemm.core.activations import Activation, SiTU, SwiGLU
from anygemm.models.checkpoint import Checkpoint
from anygemm.models.config import Config
from anygemm.models.layers import BatchedLinear, Experts, Indexer, Layer, Prenorm, SparseAttention
from anygemm.models.linears import SHARED_EXPERTS, Linears, distinct_forms
from anygemm.models.split import Split, column_parallel_shard, row_parallel_shard
from anygemm.models.stack import Stack
from anygemm.models.storage import Storage


class Blocks:
    def __init__(self, config: Config, split: Split, checkpoint: Checkpoint) -> None:
        self._config = config
        self._split = split
        self._checkpoint = checkpoint
        self._stack = Stack(config)
        self._hidden = config.size("hidden_size")
        self._all_heads = config.size("num_attention_heads")
        self._heads = split.share(self._all_heads, "attention heads")

    def grouped_query_attention(self) -> Iterator[Layer]:
        config, attention = self._config, self._linears("self_attn", self._stack.all)
        head_size = config.count("head_dim") or self._hidden // self._all_heads
        key_heads = config.count("num_key_value_heads") or self._all_heads
        if not head_size:
            raise config.fault("num_attention_heads", f"be at most the hidden_size of {self._hidden}")
        if self._all_heads % key_heads:
            raise config.fault("num_key_value_heads", f"divide the {self._all_heads} attention heads")
        queries, keys = self._heads * head_size, self._split.key_heads(key_heads) * head_size
        for qkv in attention.column_parallel("qkv", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self._hidden):
            yield qkv._replace(bias=bool(config.get("attention_bias")))
        yield from attention.row_parallel("attention output", "o_proj", queries)

    def latent_attention(self, indices: Sequence[int] | None = None) -> Iterator[Layer]:
        config, heads, hidden = self._config, self._heads, self._hidden
        attention = self._linears("self_attn", self._stack.all if indices is None else indices)
        q_rank, kv_rank = config.count("q_lora_rank"), config.size("kv_lora_rank")
        plain, rotary, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        kv_a = {"kv_a_proj_with_mqa": kv_rank + rotary}
        if q_rank:
            yield from attention.replicated("q_a and kv_a", {"q_a_proj": q_rank} | kv_a, hidden)
            yield from attention.column_parallel("q_b", {"q_b_proj": heads * (plain + rotary)}, q_rank)
        else:
            yield from attention.replicated("kv_a", kv_a, hidden)
            yield from attention.column_parallel("q", {"q_proj": heads * (plain + rotary)}, hidden)
        yield from attention.column_parallel("kv_b", {"kv_b_proj": heads * (plain + value)}, kv_rank)
        if config.get("mla_use_output_gate"):
            yield from attention.column_parallel("attention gate", {"g_proj": heads * value}, hidden)
        yield from attention.row_parallel("attention output", "o_proj", heads * value)
        if config.count("index_topk"):
            indexer = self._linears("self_attn.indexer", self._stack.with_indexer())
            yield from indexer.replicated("indexer key", {"wk": config.size("index_head_dim")}, hidden)
            yield from self._indexer(indexer, "wq_b", kv_rank + rotary, kv_rank)

    def hybrid_attention(self) -> Iterator[Layer]:
        """Kimi's: most layers have linear attention, and the rest latent attention."""
        config, full = self._config, self._stack.with_full_attention()
        nested, attention = config.section("linear_attn_config"), self._linears("self_attn", self._stack.others(full))
        heads = nested.count("num_heads") or config.size("linear_num_heads")
        head_size = nested.count("head_dim") or config.size("linear_head_dim")
        width = self._split.share(heads, "linear-attention heads") * head_size
        yield from self.latent_attention(full)
        qkv = dict.fromkeys(("q_proj", "k_proj", "v_proj"), width)
        yield from attention.column_parallel("linear-attention qkv", qkv, self._hidden)
        yield from attention.row_parallel("linear-attention output", "o_proj", width)

    def compressed_attention(self) -> Iterator[Layer]:
        """DeepSeek-V4's, with its hyper-connections."""
        config, attention = self._config, self._linears("self_attn", self._stack.all)
        head_size, q_rank, o_rank, all_groups = map(config.size, ("head_dim", "q_lora_rank", "o_lora_rank", "o_groups"))
        if self._all_heads % all_groups:
            raise config.fault("o_groups", f"divide the {self._all_heads} attention heads")
        groups, streams = self._split.share(all_groups, "output groups (o_groups)"), config.size("hc_mult")
        yield from attention.replicated("q_a and kv", {"q_a_proj": q_rank, "kv_proj": head_size}, self._hidden)
        yield from attention.column_parallel("q_b", {"q_b_proj": self._heads * head_size}, q_rank)
        for group in attention.replicated("o_a", {"o_a_proj": o_rank}, self._all_heads // all_groups * head_size):
            yield BatchedLinear(group.name, groups, group.weight)
        yield from attention.row_parallel("o_b", "o_b_proj", groups * o_rank)
        indexer = self._linears("self_attn.compressor.indexer", self._stack.with_indexer())
        yield from self._indexer(indexer, "q_b_proj", head_size, head_size)
        yield Prenorm("hyper-connection", (2 + streams) * streams, streams * self._hidden)

    def feed_forward(self) -> Iterator[Layer]:
        config, sparse = self._config, self._stack.with_experts()
        if dense := self._stack.others(sparse):
            yield from self._mlp("MLP", self._linears("mlp", dense), config.size("intermediate_size"))
        if not sparse:
            if self._split.ep > 1:
                raise config.fault("n_routed_experts", f"be 1 or more, in some layer, for --ep {self._split.ep}")
            return
        intermediate, hidden = config.size("moe_intermediate_size"), self._hidden
        if shared := config.count("n_shared_experts"):
            yield from self._mlp("shared expert", self._linears(SHARED_EXPERTS, sparse), shared * intermediate)
        if latent := config.count("routed_expert_hidden_size"):
            # Kimi K3 keeps these two in BF16, though its ignore list omits them.
            mlp = self._linears("mlp", sparse)
            yield from mlp.replicated("experts' input", {"routed_expert_down_proj": latent}, hidden, only_if_named=True)
            yield from mlp.replicated("experts' output", {"routed_expert_up_proj": hidden}, latent, only_if_named=True)
        yield from self._routed(sparse, latent or hidden, intermediate)

    def _routed(self, indices: Sequence[int], hidden: int, intermediate: int) -> Iterator[Experts]:
        config, split, ranks = self._config, self._split, self._split.expert_tp
        experts, top_k = config.size("n_routed_experts"), config.size("num_experts_per_tok")
        if top_k > experts:
            raise config.fault("num_experts_per_tok", f"be at most the {experts} routed experts")
        local, width = split.share(experts, "experts", split.ep), split.share(intermediate, "expert columns", ranks)

        def forms(index: int) -> Iterator[tuple[Storage, Storage]]:
            for expert in (0, experts - 1):  # A layer's experts are stacked, so they must be alike.
                names = (f"mlp.experts.{expert}.{part}_proj" for part in ("gate", "up", "down"))
                gate, up, down = (self._checkpoint.storage(index, name) for name in names)
                yield from itertools.product((gate, up), (down,))

        for name, (gate_up, down) in distinct_forms("experts", indices, forms):
            w13, w2 = (
                column_parallel_shard((width, width), hidden, gate_up, ranks),
                row_parallel_shard(hidden, width, down, ranks),
            )
            cuts_blocks = (w13.storage, w2.storage) != (gate_up, down)
            yield Experts(name, local, experts, top_k, w13, w2, self._activation(), cuts_blocks)

    def _mlp(self, name: str, mlp: Linears, intermediate: int) -> Iterator[Layer]:
        width, activation = self._split.share(intermediate, f"{name} columns"), self._activation()
        for gate_up in mlp.column_parallel(f"{name} gate and up", {"gate_proj": width, "up_proj": width}, self._hidden):
            yield gate_up._replace(activation=activation if len(gate_up.parts) == 2 else None)
        yield from mlp.row_parallel(f"{name} down", "down_proj", width)

    def _indexer(self, indexer: Linears, query: str, width: int, value_size: int) -> Iterator[Layer]:
        heads, head_size, top_k = map(self._config.size, ("index_n_heads", "index_head_dim", "index_topk"))
        yield from indexer.replicated("indexer query", {query: heads * head_size}, self._config.size("q_lora_rank"))
        yield Indexer("indexer", heads, head_size, top_k)
        yield SparseAttention("sparse attention", self._heads, width, value_size, top_k)

    def _activation(self) -> Activation:
        config = self._config
        if config.get("hidden_act") == "situ":
            return SiTU(config.number("activation_situ_beta") or 1, config.number("activation_situ_linear_beta") or 0)
        if config.get("hidden_act") not in (None, "silu", "swish"):
            raise config.fault("hidden_act", "be silu or situ")
        return SwiGLU(clamp=config.number("swiglu_limit", may_be_infinite=True) or None)

    def _linears(self, parent: str, indices: Sequence[int]) -> Linears:
        return Linears(self._checkpoint, indices, parent, self._split.tp, self._hidden)
