"""Which of a model's decoder layers have each kind of block."""

from collections.abc import Sequence

from anygemm.models.config import MAX_LAYERS, Config


class Stack:
    def __init__(self, config: Config) -> None:
        self._config = config
        self.all = range(config.size("num_hidden_layers"))

    def others(self, indices: Sequence[int]) -> list[int]:
        return sorted(set(self.all).difference(indices))

    def with_experts(self) -> list[int]:
        config = self._config
        if not config.count("n_routed_experts"):
            return []
        if config.items("mlp_layer_types"):
            return self.others(self._where("mlp_layer_types", "dense"))
        first, dense = config.count("first_k_dense_replace"), self._indices(config, "mlp_only_layers")
        step, frequency = config.count("decoder_sparse_step") or 1, config.count("moe_layer_freq") or 1
        return [i for i in self.all[first:] if i not in dense and (i + 1) % step == 0 and i % frequency == 0]

    def with_indexer(self) -> list[int]:
        """GLM-5.2's other layers reuse a selection, and DeepSeek-V4's make none."""
        found = self._where("indexer_types", "full") or self._where("compress_ratios", 4)
        return found or self._where("layer_types", "compressed_sparse_attention") or list(self.all)

    def with_heavy_compression(self) -> list[int]:
        """DeepSeek-V4's layers that compress their keys and have no indexer."""
        return self._where("compress_ratios", 128) or self._where("layer_types", "heavily_compressed_attention")

    def with_full_attention(self) -> list[int]:
        """The layers with full attention, in a model whose others have linear attention."""
        listed = self._indices(self._config.section("linear_attn_config"), "full_attn_layers")  # It counts from 1.
        found = self._where("layer_types", "full_attention") or [i for i in self.all if i + 1 in listed]
        return found or list(self.all[3::4])

    def _where(self, key: str, kind: object) -> list[int]:
        return [index for index, item in zip(self.all, self._config.items(key), strict=False) if item == kind]

    @staticmethod
    def _indices(config: Config, key: str) -> set[int]:
        if not all(type(item) in (int, float) and item in range(MAX_LAYERS + 1) for item in config.items(key)):
            raise config.fault(key, "be a list of layers' numbers")
        return set(config.items(key))
