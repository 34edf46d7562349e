"""Read a JSON file of a checkpoint, and its values with checks."""

import json
import math
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

import torch

from anygemm.core.errors import ArgumentError, bad_argument

MAX_BYTES = 32 << 20  # Anything larger is a file of weights.
MAX_LAYERS = 1 << 10
MAX_EXPERTS = 1 << 16
_FP32 = torch.finfo(torch.float32)
# Each is far above any published model's, and keeps the products of sizes small enough to plan.
_MAX_WIDTH = 1 << 20
_LIMITS = {
    "num_hidden_layers": MAX_LAYERS,
    "n_routed_experts": MAX_EXPERTS,
    "index_topk": 1 << 16,
    "vocab_size": 1 << 24,
    **dict.fromkeys(("num_bits", "bits", "w_bit", "hc_mult", "n_shared_experts"), 64),
    **dict.fromkeys(("num_attention_heads", "index_n_heads", "num_heads", "linear_num_heads"), 1 << 10),
    **dict.fromkeys(("head_dim", "v_head_dim", "qk_nope_head_dim", "qk_rope_head_dim"), 1 << 12),
    **dict.fromkeys(("index_head_dim", "linear_head_dim"), 1 << 12),
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 1 << 16),
    **dict.fromkeys(("first_k_dense_replace", "decoder_sparse_step", "moe_layer_freq"), MAX_LAYERS),
}
# Models and releases of transformers spell these differently. We use the first name of each.
_SYNONYMS = (
    ("n_routed_experts", "num_experts", "num_local_experts"),
    ("n_shared_experts", "num_shared_experts"),
    (
        "num_experts_per_tok",
        "num_experts_per_token",
        "experts_per_token",
        "top_k_experts",
        "moe_top_k",
        "moe_topk",
        "moe_k",
    ),
    ("num_attention_heads", "n_head", "n_heads"),
    ("num_key_value_heads", "num_attention_groups"),
    ("dtype", "torch_dtype"),
)


class Config:
    """A JSON object. An omitted key has its default value, but a null one does not."""

    def __init__(
        self, path: Path, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None, prefix: str = ""
    ) -> None:
        self.path = path
        self.values = values
        self.defaults = defaults or {}
        self.prefix = prefix  # The keys that lead to this object, each with a dot.

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config(self.path, self.values, defaults, self.prefix)

    def get(self, key: str) -> Any:
        names = self._spellings(key)
        if not names:
            return next((self.defaults[name] for name in _synonyms(key) if name in self.defaults), None)
        given = {name: self.values[name] for name in names if self.values[name] is not None}
        value = next(iter(given.values()), None)
        if len(given) > 1 and any(other != value for other in given.values()):
            raise bad_argument(str(self.path), " and ".join(given), "agree", ", ".join(map(_spelt, given.values())))
        return value

    def size(self, key: str) -> int:
        return self._integer(key, 1)

    def count(self, key: str) -> int:
        """Like `size`, but it may be 0 or absent."""
        return 0 if self.get(key) is None else self._integer(key, 0)

    def check_sizes(self) -> None:
        """Check every size, even those that no layer of ours uses, as no engine could build the model."""
        for key in (*_LIMITS, "intermediate_size", "moe_intermediate_size", "num_key_value_heads"):
            self.count(key)

    def number(self, key: str, may_be_infinite: bool = False) -> float | None:
        value = self.get(key)
        if value is None:
            return None
        if may_be_infinite and value in (math.inf, {"__float__": "Infinity"}):  # The second is transformers 5's.
            return math.inf
        if type(value) not in (int, float) or not (value == 0 or _FP32.tiny <= value <= _FP32.max):
            raise self.fault(key, "be a number of 0 or more within the range of FP32")
        return float(value)

    def word(self, key: str) -> str:
        """A string value in upper case, or "" if it is absent."""
        value = self.get(key)
        if value is not None and not (isinstance(value, str) and value.isprintable() and len(value) <= 64):
            raise self.fault(key, "be a name")
        return (value or "").strip().upper()

    def items(self, key: str) -> list[Any]:
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise self.fault(key, "be a list")
        return value or []

    def strings(self, key: str) -> list[str]:
        if not all(isinstance(item, str) for item in self.items(key)):
            raise self.fault(key, "be a list of strings")
        return self.items(key)

    def section(self, key: str) -> "Config":
        value = self.get(key) or {}
        if not isinstance(value, dict):
            raise self.fault(key, "be an object")
        return Config(self.path, value, prefix=f"{self.prefix}{key}.")

    def fault(self, key: str, expected: str) -> ArgumentError:
        value, spellings = self.get(key), self._spellings(key)
        actual = "none" if value is None else _spelt(value) + ("" if spellings else " by default")
        return bad_argument(str(self.path), self.prefix + next(iter(spellings), key), expected, actual)

    def _spellings(self, key: str) -> list[str]:
        """The names under which the file has this key."""
        return [name for name in _synonyms(key) if name in self.values]

    def _integer(self, key: str, least: int) -> int:
        value, most = self.get(key), _LIMITS.get(key, _MAX_WIDTH)
        if type(value) not in (int, float) or not least <= value <= most or value % 1:
            raise self.fault(key, f"be an integer from {least} to {most}")
        return int(value)


def _synonyms(key: str) -> tuple[str, ...]:
    return next((names for names in _SYNONYMS if key in names), (key,))


def read_start(path: Path, limit: int = MAX_BYTES) -> bytes:
    """The file, or its first `limit + 1` bytes."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        remedy = "Give a model's folder, its config.json, or its id on the Hugging Face Hub, as ORG/NAME"
        raise ArgumentError(f"cannot read {path}: {error.strerror}. {remedy}.") from error


def read_config(path: Path, limit: int = MAX_BYTES) -> Config:
    content = read_start(path, limit)
    if len(content) > limit:
        raise ArgumentError(f"{path} is too large for a config: the limit is {limit >> 20} MiB")
    try:
        values = json.loads(content, parse_int=_parse_int)
    except ValueError as error:
        raise ArgumentError(f"{path} is not JSON: {error}") from error
    except RecursionError as error:
        raise ArgumentError(f"{path} is nested too deeply for a config") from error
    if not isinstance(values, dict):
        raise bad_argument(str(path), "the file", "hold a JSON object", _spelt(values))
    return Config(path, values)


def _parse_int(digits: str) -> int | Decimal:
    """`int` refuses thousands of digits, and here the error could not name their key."""
    return int(digits) if len(digits) < 100 else Decimal(digits)


def _spelt(value: object) -> str:
    text = f"{value:.3e}" if isinstance(value, Decimal) else json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 60 else f"{text[:57]}..."
