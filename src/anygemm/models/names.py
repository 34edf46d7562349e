"""Read a tensor's name: where in the model it lies, and what transformers calls it."""

import functools
import re
from typing import NamedTuple

_IN_A_LAYER = re.compile(r"(.*?(?:^|\.)(?:layers?|h|blocks?))\.(\d{1,9})\.(.+)")
_TOWER = re.compile(
    r"vis(ion|ual)|(^|[._])vit[._]|audio|speech|image|projector|(^|\.)(talker|code2wav)\.", re.IGNORECASE
)
_DRAFT = re.compile(r"(^|[._])(mtp|nextn)[._]")
_HEAD = re.compile(r"(^|\.)(lm_head|head|embed_out|output_layer)$")
_EMBEDDING = re.compile(r"(^|\.)(embed|embed_tokens\w*|embed_in|(tok_|word_)?embeddings|wte)$")
# The names of makers' own checkpoints, which transformers changes as it loads them.
_RENAMES = {
    "attn": "self_attn",
    **dict.fromkeys(("ffn", "block_sparse_moe"), "mlp"),
    "w1": "gate_proj",
    "w3": "up_proj",
    "w2": "down_proj",
    "wgate": "gate_proj",
    **{f"w{name}": f"{name}_proj" for name in ("q_a", "q_b", "kv", "o_a", "o_b")},
}


class Place(NamedTuple):
    """Of a module inside a layer of the language model."""

    stack: str  # As "model.layers".
    layer: int
    path: str  # As "self_attn.q_proj".


@functools.lru_cache(maxsize=1 << 14)
def place_of(name: str) -> Place | None:
    found = _IN_A_LAYER.fullmatch(name)
    return Place(found[1], int(found[2]), found[3]) if found and not is_in_tower(found[1]) else None


@functools.lru_cache(maxsize=1024)
def usual_path(path: str) -> str:
    return ".".join(_RENAMES.get(word, word) for word in path.split("."))


def is_in_tower(name: str) -> bool:
    """Whether it belongs to an encoder of images or sound."""
    return bool(_TOWER.search(name))


def is_draft(name: str) -> bool:
    """Whether it serves only speculative decoding."""
    return bool(_DRAFT.search(name))


def is_head(name: str) -> bool:
    return bool(_HEAD.search(name)) and not is_in_tower(name)


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(name)) and not is_in_tower(name)
