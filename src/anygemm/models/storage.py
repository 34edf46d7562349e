"""How a checkpoint stores its weights, as its config says."""

import json
from typing import NamedTuple

from anygemm.core.formats import BLOCKS, MX_BLOCK, WHOLE_AXIS
from anygemm.models.config import Config


class Storage(NamedTuple):
    label: str
    block: tuple[int, int] | None = None  # None where anygemm cannot multiply it.
    power_of_two: bool = False
    is_fp4: bool = False


_UNQUANTISED = Storage("not quantised, so taken as FP8 in blocks of 128x128", (128, 128))
_MXFP4 = Storage("MXFP4", (1, MX_BLOCK), power_of_two=True, is_fp4=True)
_FP8_ROWS = Storage("FP8 with a scale for each row", (1, WHOLE_AXIS))
_BY_METHOD = {  # Those that have no options.
    "MXFP4": _MXFP4,
    "MXFP8": Storage("FP8 in blocks of 1x32, UE8M0 scales", (1, MX_BLOCK), power_of_two=True),
    "FBGEMM_FP8": _FP8_ROWS,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROWS,
    "FP8_PB_WO": Storage("FP8 in blocks of 128x128", (128, 128)),
}


def dense_and_expert_storage(config: Config) -> tuple[Storage, Storage]:
    quantization = config.section("quantization_config")
    if groups := quantization.section("config_groups").values:
        dense, experts = _of_groups(quantization, list(groups))
    elif not quantization.values:
        dense = experts = _UNQUANTISED
    else:
        dense = experts = _of_method(quantization)
    expert_dtype = str(quantization.get("expert_dtype") or config.get("expert_dtype") or "fp8").lower()
    if expert_dtype in ("fp4", "mxfp4") or quantization.get("store_dtype") == "mxfp4":
        experts = _MXFP4
    is_spared = (dense.block is None or dense.is_fp4) and _spares_attention(quantization)
    return _UNQUANTISED if is_spared else dense, experts


def _of_method(quantization: Config) -> Storage:
    method = str(quantization.get("quant_algo") or quantization.get("quant_method") or "an unnamed format").upper()
    if method != "FP8":
        return _BY_METHOD.get(method, Storage(method))
    if (kind := str(quantization.get("fmt") or "e4m3").upper()) not in ("E4M3", "E4M3FN"):
        return Storage(f"FP8 as {kind}")
    # Only transformers' own method has blocks by default.
    defaults = {} if quantization.get("quant_algo") else {"weight_block_size": [128, 128]}
    quantization = Config(quantization.path, quantization.values, defaults)
    return _fp8(quantization, "weight_block_size", str(quantization.get("scale_fmt")).lower() == "ue8m0")


def _of_groups(quantization: Config, names: list[str]) -> tuple[Storage, Storage]:
    """compressed-tensors has a scheme for each group of layers. Experts may have one of their own."""
    groups = [quantization.section("config_groups").section(name) for name in names]
    groups.sort(key=lambda group: "expert" in json.dumps(group.get("targets")))
    return _of_scheme(groups[0].section("weights")), _of_scheme(groups[-1].section("weights"))


def _of_scheme(weights: Config) -> Storage:
    bits, is_float, group = weights.size("num_bits"), weights.get("type") == "float", weights.get("group_size")
    if not is_float:
        return Storage(f"INT{bits}")
    if bits != 8:
        formats = {(4, MX_BLOCK): _MXFP4, (4, 16): Storage("NVFP4")}
        return formats.get((bits, weights.count("group_size")), Storage(f"FP{bits}"))
    if weights.get("strategy") == "channel":
        return _FP8_ROWS
    if weights.get("strategy") == "group":
        return _fp8(Config(weights.path, {"group_size": [1, group]}), "group_size", power_of_two=group == 32)
    return _fp8(weights, "block_structure", power_of_two=False)


def _fp8(config: Config, key: str, power_of_two: bool) -> Storage:
    block = config.items(key)
    if not block:
        return Storage("FP8 with one scale", (WHOLE_AXIS, WHOLE_AXIS))
    if len(block) != 2 or not all(length in BLOCKS for length in block):
        raise config.fault(key, "be two powers of two up to 128")
    rows, depth = map(int, block)
    return Storage(f"FP8 in blocks of {rows}x{depth}" + ", UE8M0 scales" * power_of_two, (rows, depth), power_of_two)


def _spares_attention(quantization: Config) -> bool:
    """Checkpoints in 4 bits mostly quantise only their routed experts."""
    spared = [quantization.get(key) for key in ("ignore", "modules_to_not_convert", "exclude_modules")]
    return "self_attn" in json.dumps(spared)
