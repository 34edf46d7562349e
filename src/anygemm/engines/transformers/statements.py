"""Which of the checkpoints that a `quantization_config` describes our layers hold."""

from typing import Any

from anygemm.core.dtypes import FP4, FP8
from anygemm.export.schemes import FP8_ROWS, MXFP4, MXFP8, NVFP4, Scheme
from anygemm.formats.records import BLOCKS

_MODELOPT = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION")
_GROUPED = {(4, MXFP4.block[1]): MXFP4, (4, NVFP4.block[1]): NVFP4, (8, MXFP8.block[1]): MXFP8}  # By bits and size.


def stated_schemes(config: dict[str, Any]) -> list[Scheme] | None:
    """Those that its FP8 weights may have, or None if our layers cannot hold it. FP4's tensors speak for themselves."""
    method = config.get("quant_method")
    if method == "modelopt":
        return [FP8_ROWS, MXFP8] if config.get("quant_algo") in _MODELOPT else None
    if method in ("fp8", "mxfp8"):
        block = config.get("weight_block_size")
        scheme = MXFP8 if method == "mxfp8" else FP8_ROWS if block is None else _in_blocks(block)
        return [scheme] if scheme and not config.get("modules_to_convert") else None
    if any(config.get(extra) for extra in ("kv_cache_scheme", "transform_config", "sparsity_config")):
        return None
    schemes = [_group_scheme(group) for group in (config.get("config_groups") or {}).values()]
    if not schemes or None in schemes or config.get("quantization_status", "").split(" ")[0] != "compressed":
        return None
    fp8 = list(dict.fromkeys(each for each in schemes if each and each.dtype != FP4))
    return fp8 if len(set(fp8) - {FP8_ROWS, MXFP8}) < 2 else None  # A shape may fit two kinds of block.


def _group_scheme(group: Any) -> Scheme | None:
    if not isinstance(group, dict) or group.get("output_activations"):
        return None
    weights = group.get("weights") or {}
    if weights.get("type") != "float" or weights.get("symmetric") is False or weights.get("actorder") == "group":
        return None
    bits, strategy = weights.get("num_bits"), weights.get("strategy")
    if strategy in ("group", "tensor_group"):
        return _GROUPED.get((bits or 0, weights.get("group_size") or 0))
    if bits != 8:
        return None
    return FP8_ROWS if strategy in ("channel", "tensor") else _in_blocks(weights.get("block_structure"))


def _in_blocks(value: Any) -> Scheme | None:
    is_block = isinstance(value, (list, tuple)) and len(value) == 2 and all(side in BLOCKS for side in value)
    return Scheme(FP8, (int(value[0]), int(value[1]))) if is_block else None
