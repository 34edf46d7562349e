"""The layers of each kind of attention and feed-forward block, fused and split as vLLM and SGLang do it."""

from collections.abc import Iterator, Sequence

from anygemm.core.activations import Activation, SiTU, SwiGLU
from anygemm.models.config import Config
from anygemm.models.layers import BatchedLinear, Experts, Indexer, Layer, Linear, Prenorm, SparseAttention, Weight
from anygemm.models.split import Split, split_inputs, split_outputs
from anygemm.models.storage import Storage


class Blocks:
    def __init__(self, config: Config, split: Split, dense: Storage, experts: Storage) -> None:
        self._config = config
        self._split = split
        self._dense = dense
        self._experts = experts
        self._hidden = config.size("hidden_size")
        self._all_heads = config.size("num_attention_heads")
        self._heads = split.share(self._all_heads, "attention heads")

    def grouped_query_attention(self) -> Iterator[Layer]:
        config = self._config
        head_size = config.count("head_dim") or max(self._hidden // self._all_heads, 1)
        keys = self._split.key_heads(config.count("num_key_value_heads") or self._all_heads) * head_size
        qkv = self._by_outputs("qkv", (self._heads * head_size, keys, keys), self._hidden)
        yield qkv._replace(bias=bool(config.get("attention_bias")))
        yield self._by_inputs("attention output", self._heads * head_size)

    def latent_attention(self) -> Iterator[Layer]:
        config, heads = self._config, self._heads
        q_rank, kv_rank = config.count("q_lora_rank"), config.size("kv_lora_rank")
        plain, rotary, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        if q_rank:
            yield self._whole("q_a and kv_a", (q_rank, kv_rank + rotary), self._hidden)
        else:
            yield self._whole("kv_a", (kv_rank + rotary,), self._hidden)
        yield self._by_outputs("q_b" if q_rank else "q", (heads * (plain + rotary),), q_rank or self._hidden)
        yield self._by_outputs("kv_b", (heads * (plain + value),), kv_rank)
        if config.get("mla_use_output_gate"):
            yield self._by_outputs("attention gate", (heads * value,), self._hidden)
        yield self._by_inputs("attention output", heads * value)
        if config.count("index_topk"):
            yield self._whole("indexer key", (config.size("index_head_dim"),), self._hidden)
            yield from self._indexer(kv_rank + rotary, kv_rank)

    def hybrid_attention(self) -> Iterator[Layer]:
        """Kimi's: most layers have linear attention, and the rest latent attention."""
        config = self._config
        nested = config.section("linear_attn_config")
        heads = nested.count("num_heads") or config.size("linear_num_heads")
        head_size = nested.count("head_dim") or config.size("linear_head_dim")
        width = self._split.share(heads, "linear-attention heads") * head_size
        yield from self.latent_attention()
        yield self._by_outputs("linear-attention qkv", (width,) * 3, self._hidden)
        yield self._by_inputs("linear-attention output", width)

    def compressed_attention(self) -> Iterator[Layer]:
        """DeepSeek-V4's, with its hyper-connections."""
        config = self._config
        head_size, q_rank, o_rank, all_groups = map(config.size, ("head_dim", "q_lora_rank", "o_lora_rank", "o_groups"))
        if self._all_heads % all_groups:
            raise config.fault("o_groups", f"divide the {self._all_heads} attention heads")
        groups, streams = self._split.share(all_groups, "output groups (o_groups)"), config.size("hc_mult")
        yield self._whole("q_a and kv", (q_rank, head_size), self._hidden)
        yield self._by_outputs("q_b", (self._heads * head_size,), q_rank)
        yield BatchedLinear("o_a", groups, Weight(o_rank, self._all_heads // all_groups * head_size, self._dense))
        yield self._by_inputs("o_b", groups * o_rank)
        yield from self._indexer(head_size, head_size)
        yield Prenorm("hyper-connection", (2 + streams) * streams, streams * self._hidden)

    def feed_forward(self) -> Iterator[Layer]:
        config = self._config
        experts = config.count("n_routed_experts")
        if not experts or self._has_dense_layers():
            yield from self._mlp("MLP", config.size("intermediate_size"))
        if not experts:
            if self._split.ep > 1:
                raise config.fault("n_routed_experts", f"be 1 or more, for --ep {self._split.ep}")
            return
        intermediate, hidden = config.size("moe_intermediate_size"), self._hidden
        if shared := config.count("n_shared_experts"):
            yield from self._mlp("shared expert", shared * intermediate)
        if latent := config.count("routed_expert_hidden_size"):
            yield self._whole("experts' input", (latent,), hidden)
            yield self._whole("experts' output", (hidden,), latent)
        yield self._routed(experts, latent or hidden, intermediate)

    def _routed(self, experts: int, hidden: int, intermediate: int) -> Experts:
        split, ranks = self._split, self._split.expert_tp
        local, width = split.share(experts, "experts", split.ep), split.share(intermediate, "expert columns", ranks)
        w13 = split_outputs((width, width), hidden, self._experts, ranks)
        w2 = split_inputs(hidden, width, self._experts, ranks)
        top_k = self._config.size("num_experts_per_tok")
        return Experts("experts", local, experts, top_k, w13, w2, self._activation())

    def _mlp(self, name: str, intermediate: int) -> Iterator[Layer]:
        width = self._split.share(intermediate, f"{name} columns")
        gate_up = self._by_outputs(f"{name} gate and up", (width, width), self._hidden)
        yield gate_up._replace(activation=self._activation())
        yield self._by_inputs(f"{name} down", width)

    def _indexer(self, width: int, value_size: int) -> Iterator[Layer]:
        heads, head_size, top_k = map(self._config.size, ("index_n_heads", "index_head_dim", "index_topk"))
        yield self._whole("indexer query", (heads * head_size,), self._config.size("q_lora_rank"))
        yield Indexer("indexer", heads, head_size, top_k)
        yield SparseAttention("sparse attention", self._heads, width, value_size, top_k)

    def _has_dense_layers(self) -> bool:
        config = self._config
        if kinds := config.items("mlp_layer_types"):
            return "dense" in kinds
        skips_layers = max(config.count("decoder_sparse_step"), config.count("moe_layer_freq")) > 1
        return bool(config.count("first_k_dense_replace") or config.items("mlp_only_layers") or skips_layers)

    def _activation(self) -> Activation:
        config = self._config
        if config.get("hidden_act") == "situ":
            return SiTU(config.number("activation_situ_beta") or 1, config.number("activation_situ_linear_beta") or 0)
        if config.get("hidden_act") not in (None, "silu", "swish"):
            raise config.fault("hidden_act", "be silu or situ")
        return SwiGLU(clamp=config.number("swiglu_limit") or None)

    def _whole(self, name: str, parts: Sequence[int], k: int) -> Linear:
        return Linear(name, Weight(sum(parts), k, self._dense), tuple(parts))

    def _by_outputs(self, name: str, parts: Sequence[int], k: int) -> Linear:
        return Linear(name, split_outputs(parts, k, self._dense, self._split.tp), tuple(parts))

    def _by_inputs(self, name: str, k: int) -> Linear:
        return Linear(name, split_inputs(self._hidden, k, self._dense, self._split.tp))
