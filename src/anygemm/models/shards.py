"""The shape of each dense matrix of one decoder layer on a tensor-parallel rank."""

from collections.abc import Sequence

from anygemm.models.config import Config
from anygemm.models.matrices import Matrix
from anygemm.models.roles import Role
from anygemm.models.split import Split


class Shards:
    def __init__(self, config: Config, split: Split, layer: Sequence[tuple[Matrix, Role]]) -> None:
        self._config = config
        self._split = split
        self._keys = [matrix for matrix, role in layer if role.cut == "key heads" and "index" not in matrix.name]
        # What the attention heads put out together.
        self._width = next((matrix.shape[1] for matrix, role in layer if role.cut == "head columns"), 0)

    def shape(self, matrix: Matrix, role: Role) -> tuple[list[int], int]:
        """The rows of each projection that the matrix holds, and its columns."""
        (n, k), share = matrix.shape, self._split.share
        unit = role.name.removesuffix(" down").removesuffix(" up").removesuffix(" gate and") + " columns"
        match role.cut:
            case "heads":
                return [self._by_heads(n)], k
            case "head columns":
                return [n], self._by_heads(k)
            case "key heads":
                # With no value projection, engines load the keys' weights in its place.
                return [self._by_key_heads(n)] * (2 if self._keys == [matrix] else 1), k
            case "qkv" if n > self._width > 0:
                keys = (n - self._width) // 2
                return [self._by_heads(self._width), *[self._by_key_heads(keys, keys)] * 2], k
            case "mamba":
                return [self._mamba_rows(n)], k
            case "rows" if role.part == "gate and up":
                return [share(n // 2, unit)] * 2, k
            case "rows" | "groups" | "qkv":
                return [share(n, unit)], k
            case "columns":
                return [n], share(k, unit)
        return [n], k

    def _by_heads(self, length: int) -> int:
        self._split.share(self._config.count("num_attention_heads") or length, "attention heads")
        return length // self._split.tp

    def _by_key_heads(self, rows: int, value_rows: int = 0) -> int:
        if self._split.tp == 1:
            return rows
        heads = self._key_heads(value_rows or min((matrix.shape[0] for matrix in self._keys), default=rows))
        return rows // heads * self._split.key_heads(heads)

    def _key_heads(self, value_rows: int) -> int:
        """Layers of one model may differ, so the config's count holds only where the shapes agree with it."""
        config = self._config
        heads, stated = config.size("num_attention_heads"), config.count("num_key_value_heads")
        head_size = config.count("v_head_dim") or config.count("head_dim")
        if stated and stated * head_size == value_rows:
            return stated
        return max(value_rows * heads // (self._width or value_rows), 1)

    def _mamba_rows(self, rows: int) -> int:
        """Each rank has the whole of a single group's two state projections."""
        config, split = self._config, self._split
        groups = config.count("n_groups") or config.count("mamba_n_groups")
        state = config.count("ssm_state_size") or config.count("mamba_d_state") or config.count("state_size")
        if groups > 1:
            split.share(groups, "Mamba groups")
        whole = 2 * state if groups == 1 else 0
        return split.share(rows - whole, "Mamba input rows") + whole
