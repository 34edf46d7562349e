"""What each matrix of a decoder layer is for, and how vLLM and SGLang fuse it and split it among ranks.

Models share these names far more than they share configs, so no family is listed here.
"""

import functools
import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from anygemm.models.names import usual_path

# By rows, as attention heads, key-value heads or otherwise; by columns; or not at all.
Cut = Literal["heads", "key heads", "qkv", "mamba", "groups", "rows", "head columns", "columns", "whole", "unknown"]


class Role(NamedTuple):
    name: str  # Of the layer. Modules with one name are fused into it.
    cut: Cut
    part: Literal["", "gate", "up", "gate and up", "down"] = ""  # Of an MLP or of the experts.
    only_if_named: bool = False  # Its maker keeps it in floating point, though ignore lists omit it.


Roles = Mapping[str, Role]  # By the last word of a module's name.


def _each(names: str, role: Role) -> dict[str, Role]:
    return dict.fromkeys(names.split(), role)


def _mlp(name: str, first: str) -> dict[str, Role]:
    return {
        "gate_proj": Role(f"{name} {first}", "rows", "gate"),
        **_each("up_proj fc1 c_fc dense_h_to_4h", Role(f"{name} {first}", "rows", "up")),
        **_each("gate_up_proj input_linear", Role(f"{name} {first}", "rows", "gate and up")),
        **_each("down_proj fc2 c_proj dense_4h_to_h output_linear", Role(f"{name} down", "columns", "down")),
    }


_OUTPUT = {
    **_each("g_proj gate_proj", Role("attention gate", "heads")),
    **_each("o_proj out_proj c_proj dense", Role("attention output", "head columns")),
}
_ATTENTION = {
    **_each("q_proj query", Role("qkv", "heads")),
    **_each("k_proj key v_proj value index_q_proj", Role("qkv", "key heads")),
    "index_k_proj": Role("qkv", "whole"),
    **_each("qkv_proj query_key_value c_attn", Role("qkv", "qkv")),
    **_OUTPUT,
}
_LATENT = {
    **_each("q_a_proj kv_a_proj_with_mqa", Role("q_a and kv_a", "whole")),
    "q_b_proj": Role("q_b", "heads"),
    "q_proj": Role("q", "heads"),
    "kv_b_proj": Role("kv_b", "heads"),
    **_OUTPUT,
}
_COMPRESSED = {
    **_each("q_a_proj kv_proj", Role("q_a and kv", "whole")),
    "q_b_proj": Role("q_b", "heads"),
    "o_a_proj": Role("o_a", "groups"),
    "o_b_proj": Role("o_b", "columns"),
}
_LINEAR_ATTENTION = {
    **_each("q_proj k_proj v_proj", Role("linear-attention qkv", "rows")),
    **_each("in_proj_qkv in_proj_z in_proj_qkvz", Role("linear-attention qkvz", "rows")),
    **_each("b_proj in_proj_b in_proj_a in_proj_ba", Role("linear-attention rates", "rows")),
    "f_a_proj": Role("linear-attention decay a", "whole"),
    "f_b_proj": Role("linear-attention decay b", "rows"),
    "g_a_proj": Role("linear-attention gate a", "whole"),
    **_each("g_proj g_b_proj", Role("linear-attention gate", "rows")),
    **_each("o_proj out_proj", Role("linear-attention output", "columns")),
}
MAMBA_INPUT = Role("Mamba input", "mamba")
_MAMBA = {"in_proj": MAMBA_INPUT, "out_proj": Role("Mamba output", "columns")}
INDEXER_KEY, INDEXER_QUERY = Role("indexer key", "whole"), Role("indexer query", "whole")
_INDEXER = {
    "wk": INDEXER_KEY,
    "q_b_proj": INDEXER_QUERY,
    "q_proj": _ATTENTION["index_q_proj"],
    "k_proj": _ATTENTION["index_k_proj"],
}
_AROUND_EXPERTS = {
    "routed_expert_down_proj": Role("experts' input", "whole", only_if_named=True),
    "fc1_latent_proj": Role("experts' input", "whole"),
    "routed_expert_up_proj": Role("experts' output", "whole", only_if_named=True),
    "fc2_latent_proj": Role("experts' output", "whole"),
}
EXPERTS = {leaf: role._replace(name="experts") for leaf, role in _mlp("", "").items()}
PRENORM = Role("hyper-connection", "whole", only_if_named=True)
HEAD = Role("output head", "rows", only_if_named=True)

_SHARED, _GATED = r"shared?_(experts?|mlp)", r"(gate_proj|gate_up_proj|input_linear)"
# The first pattern that the path of a module or of one of its siblings ends with gives the roles of them all.
_BLOCKS: Mapping[str, Roles] = {
    r"indexer\.\w+": _INDEXER,
    r"o_a_proj": _COMPRESSED,
    r"q_a_proj": _LATENT,
    r"kv_b_proj": _LATENT | {"kv_a_proj_with_mqa": Role("kv_a", "whole")},
    r"b_proj|(linear_attn|forget_gate)\.\w+": _LINEAR_ATTENTION,
    r"(mixer|mamba)\.in_proj": _MAMBA,
    r"[qk]_proj|\w*(attn|attention)(\.self|\.output)?\.\w+": _ATTENTION,
    rf"{_SHARED}\.{_GATED}": _mlp("shared expert", "gate and up"),
    rf"{_SHARED}\.\w+": _mlp("shared expert", "up"),
    _GATED: _mlp("MLP", "gate and up") | _AROUND_EXPERTS,
    r"\w+": _mlp("MLP", "up") | _AROUND_EXPERTS,
}
# Routers and the like, which engines keep in floating point on their own kernels.
_NO_LAYER = re.compile(
    r"(^|\.)(gate|router(\.\w+)?|shared_expert_gate|weights_proj|\w*(res_proj|bias|embed\w*)|compressor\.\w+)$"
)
_PRENORM = re.compile(r"hc_(attn|ffn)_fn|(attn|ffn)_hc\.fn")
_PARTS = ("q_proj", "query", "k_proj", "v_proj", "q_a_proj", "gate_proj", "in_proj_qkv", "in_proj_b", "index_q_proj")
_ORDER = (
    *("q_a", "kv_a", "q", "kv_b", "attention", "o_"),
    *(f"linear-attention {part}" for part in ("q", "rates", "decay", "gate", "output")),
    *("Mamba", "indexer ", "indexer", "sparse", "hyper", "MLP gate", "MLP up", "MLP"),
    *("shared expert gate", "shared expert up", "shared", "experts'", "experts"),
)


@functools.lru_cache(maxsize=1024)  # Most layers of a model are alike.
def role_of(path: str, siblings: tuple[str, ...], is_weight: bool) -> Role | None:
    """For a matrix at `path` in its layer. None if it is no GEMM of ours."""
    if _PRENORM.fullmatch(path):
        return PRENORM
    if _NO_LAYER.search(path) or not is_weight:
        return None
    roles = next(
        (roles for end, roles in _BLOCKS.items() if any(re.search(rf"(^|\.)({end})$", each) for each in siblings)), {}
    )
    return roles.get(path.rpartition(".")[2], Role(path, "unknown"))


def part_position(module: str) -> int:
    """Where a module comes among those that are fused with it."""
    leaf = usual_path(module.rpartition(".")[2])
    return _PARTS.index(leaf) if leaf in _PARTS else len(_PARTS)


@functools.lru_cache(maxsize=1024)
def position(name: str) -> tuple[int, str]:
    """Where a layer comes in a report: attention first, and experts last."""
    return next((index for index, start in enumerate(_ORDER) if name.startswith(start)), len(_ORDER)), name
