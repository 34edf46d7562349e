"""The matrices of each kind of attention and feed-forward block, as the models' makers name them."""

from collections.abc import Iterator, Mapping, Sequence

from anygemm.models.config import Config
from anygemm.models.modules import Tensor
from anygemm.models.sources.stack import Stack

Tensors = Iterator[tuple[str, Tensor]]
Shapes = Mapping[str, tuple[int, ...]]


class Blocks:
    def __init__(self, config: Config, mlp: str, moe: str) -> None:
        """`mlp` and `moe` name the feed-forward module of a layer without and with experts."""
        self._config = config
        self._mlp = mlp
        self._moe = moe
        self._stack = Stack(config)
        self._hidden = config.size("hidden_size")
        self._heads = config.size("num_attention_heads")

    def vocabulary(self) -> Tensors:
        table = Tensor((self._config.size("vocab_size"), self._hidden))
        return iter({"model.embed_tokens.weight": table, "lm_head.weight": table}.items())

    def grouped_query_attention(self) -> Tensors:
        config, hidden = self._config, self._hidden
        head_size = config.count("head_dim") or hidden // self._heads
        key_heads = config.count("num_key_value_heads") or self._heads
        if not head_size:
            raise config.fault("num_attention_heads", f"be at most the hidden_size of {hidden}")
        if self._heads % key_heads:
            raise config.fault("num_key_value_heads", f"divide the {self._heads} attention heads")
        queries, keys = self._heads * head_size, key_heads * head_size
        qkv = {"q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden)}
        yield from _weights(self._stack.all, "self_attn", qkv, bias=bool(config.get("attention_bias")))
        yield from _weights(self._stack.all, "self_attn", {"o_proj": (hidden, queries)})

    def latent_attention(self, indices: Sequence[int] | None = None) -> Tensors:
        config, heads, hidden = self._config, self._heads, self._hidden
        q_rank, kv_rank = config.count("q_lora_rank"), config.size("kv_lora_rank")
        plain, rotary, value = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        shapes = {"kv_a_proj_with_mqa": (kv_rank + rotary, hidden), "kv_b_proj": (heads * (plain + value), kv_rank)}
        shapes["o_proj"] = hidden, heads * value
        if q_rank:
            shapes |= {"q_a_proj": (q_rank, hidden), "q_b_proj": (heads * (plain + rotary), q_rank)}
        else:
            shapes["q_proj"] = heads * (plain + rotary), hidden
        if config.get("mla_use_output_gate"):
            shapes["g_proj"] = heads * value, hidden
        yield from _weights(self._stack.all if indices is None else indices, "self_attn", shapes)
        if config.count("index_topk"):
            key = {"wk": (config.size("index_head_dim"), hidden)}
            yield from _weights(self._stack.with_indexer(), "self_attn.indexer", key | self._indexer())

    def hybrid_attention(self) -> Tensors:
        """Kimi's: most layers have linear attention, and the rest latent attention."""
        config, hidden, full = self._config, self._hidden, self._stack.with_full_attention()
        nested = config.section("linear_attn_config")
        heads = nested.count("num_heads") or config.size("linear_num_heads")
        head_size = nested.count("head_dim") or config.size("linear_head_dim")
        width = heads * head_size
        shapes = dict.fromkeys(("q_proj", "k_proj", "v_proj"), (width, hidden))
        shapes |= {"o_proj": (hidden, width), "b_proj": (heads, hidden)}
        shapes |= {"f_a_proj": (head_size, hidden), "f_b_proj": (width, head_size)}
        low_rank_gate = {"g_a_proj": (head_size, hidden), "g_b_proj": (width, head_size)}
        shapes |= {"g_proj": (width, hidden)} if nested.get("use_full_rank_gate") else low_rank_gate
        yield from self.latent_attention(full)
        yield from _weights(self._stack.others(full), "self_attn", shapes)

    def compressed_attention(self) -> Tensors:
        """DeepSeek-V4's, with its hyper-connections."""
        config, hidden, stack = self._config, self._hidden, self._stack
        head_size, q_rank, o_rank, groups = map(config.size, ("head_dim", "q_lora_rank", "o_lora_rank", "o_groups"))
        if self._heads % groups:
            raise config.fault("o_groups", f"divide the {self._heads} attention heads")
        width, streams, indexed = self._heads * head_size, config.size("hc_mult"), stack.with_indexer()
        shapes = {"wq_a": (q_rank, hidden), "wkv": (head_size, hidden), "wq_b": (width, q_rank)}
        shapes |= {"wo_a": (groups * o_rank, width // groups), "wo_b": (hidden, groups * o_rank)}
        yield from _weights(stack.all, "attn", shapes)
        yield from _weights(indexed, "attn.indexer", self._indexer())
        for indices, parent, rows in (  # The windows of a layer with an indexer overlap, which doubles the rows.
            (indexed, "attn.compressor", 2 * head_size),
            (indexed, "attn.indexer.compressor", 2 * config.size("index_head_dim")),
            (stack.with_heavy_compression(), "attn.compressor", head_size),
        ):
            yield from _weights(indices, parent, dict.fromkeys(("wkv", "wgate"), (rows, hidden)))
        mixer = Tensor(((2 + streams) * streams, streams * hidden))
        yield from ((f"model.layers.{index}.hc_{part}_fn", mixer) for index in stack.all for part in ("attn", "ffn"))

    def feed_forward(self) -> Tensors:
        config, hidden, sparse = self._config, self._hidden, self._stack.with_experts()
        if dense := self._stack.others(sparse):
            yield from _weights(dense, self._mlp, _gated(config.size("intermediate_size"), hidden))
        if not sparse:
            return
        experts, width = config.size("n_routed_experts"), config.size("moe_intermediate_size")
        yield from _weights(sparse, self._moe, {"gate": (experts, hidden)})
        if shared := config.count("n_shared_experts"):
            yield from _weights(sparse, f"{self._moe}.shared_experts", _gated(shared * width, hidden))
        if latent := config.count("routed_expert_hidden_size"):
            shapes = {"routed_expert_down_proj": (latent, hidden), "routed_expert_up_proj": (hidden, latent)}
            yield from _weights(sparse, self._moe, shapes)
        yield from _weights(sparse, f"{self._moe}.experts", _gated(width, latent or hidden, experts))

    def _indexer(self) -> dict[str, tuple[int, int]]:
        heads, head_size, q_rank = map(self._config.size, ("index_n_heads", "index_head_dim", "q_lora_rank"))
        return {"wq_b": (heads * head_size, q_rank), "weights_proj": (heads, self._hidden)}


def _gated(width: int, hidden: int, *experts: int) -> Shapes:
    wide = (*experts, width, hidden)
    return {"gate_proj": wide, "up_proj": wide, "down_proj": (*experts, hidden, width)}


def _weights(indices: Sequence[int], parent: str, shapes: Shapes, bias: bool = False) -> Tensors:
    for index in indices:
        for name, shape in shapes.items():
            yield f"model.layers.{index}.{parent}.{name}.weight", Tensor(shape)
            if bias:
                yield f"model.layers.{index}.{parent}.{name}.bias", Tensor(shape[:1])
