"""The ways in which the tools that quantise checkpoints spell a format."""

import re

from anygemm.formats.records import BLOCKS, MX_BLOCK, NVFP4_BLOCK
from anygemm.models.config import Config
from anygemm.models.storage import (
    FP8_BLOCKS,
    FP8_ROWS,
    FP8_TENSOR,
    MXFP4,
    MXFP8,
    NVFP4,
    UNQUANTISED,
    Inputs,
    Storage,
    fp8_in_blocks,
    integers,
)

# Values of `quant_method`, ModelOpt's algorithms and compressed-tensors' presets.
_BY_NAME = {
    "FP8": FP8_TENSOR._replace(inputs="static"),
    **dict.fromkeys(("FP8_DYNAMIC", "FP8_PER_CHANNEL_PER_TOKEN", "FBGEMM_FP8"), FP8_ROWS),
    **dict.fromkeys(("FP8_BLOCK", "FP8_PB_WO", "FP8_BLOCK_SCALES"), FP8_BLOCKS),
    **dict.fromkeys(("BF16", "BFLOAT16", "FP16", "FLOAT16", "UNQUANTIZED"), UNQUANTISED),
    **{each.label: each for each in (MXFP8, MXFP4, NVFP4)},
    **{f"{each.label}A16": each._replace(inputs="float") for each in (MXFP8, MXFP4, NVFP4)},
    "W4A16_NVFP4": NVFP4._replace(inputs="float"),
    "MXFP4XFP8": MXFP4,
    "INT8": integers(8)._replace(inputs="dynamic"),
}
_INTEGER_PRESET = re.compile(r"W(\d)A(\d+|FP8)(_ASYM)?")
_E4M3 = ("E4M3", "E4M3FN")


def named_storage(name: str) -> Storage:
    """The storage for a method, algorithm or preset. An unknown one keeps its name, and has no format."""
    if found := _INTEGER_PRESET.fullmatch(name):
        storage = integers(int(found[1]), 0 if name == "W8A8" else 128)
        return storage if found[2] == "16" else storage._replace(inputs="dynamic")
    return _BY_NAME.get(name, Storage(name))


def method_storage(section: Config, method: str) -> Storage:
    """The storage for a section that states one format, by its `quant_method`."""
    if method == "FP8":
        return fp8_storage(section)
    bits = section.count("bits") or section.count("w_bit")
    if method in ("AWQ", "GPTQ") and bits:
        return integers(bits, _group(section) or section.count("q_group_size"), method)
    return named_storage(method)


def fp8_storage(section: Config) -> Storage:
    """The storage for a section with `"quant_method": "fp8"`."""
    kind = section.word("fmt").removeprefix("TORCH.").removeprefix("FLOAT8_").removeprefix("FP8_")
    if kind not in ("", *_E4M3):
        return Storage(f"FP8 as {kind}", bits=8)
    # transformers defaults to 128x128 blocks, but always saves the key. So an activation scheme with no block size
    # comes from AutoFP8, which has one scale a tensor.
    section = section.with_defaults({} if section.get("activation_scheme") else {"weight_block_size": [128, 128]})
    inputs: Inputs = "static" if section.word("activation_scheme") == "STATIC" else "dynamic"
    if not section.items("weight_block_size"):
        return FP8_TENSOR._replace(inputs=inputs)
    storage = fp8_in_blocks(_block(section, "weight_block_size"), section.word("scale_fmt") == "UE8M0")
    return storage._replace(inputs=inputs)


def expert_storage(section: Config) -> Storage | None:
    """The routed experts' storage, if DeepSeek-V4's keys say that it is not FP8 like the other weights'."""
    name = section.word("moe_quant_algo") or section.word("store_dtype") or section.word("expert_dtype")
    return None if name in ("", "FP8") else named_storage("MXFP4" if name == "FP4" else name)


def group_storage(group: Config) -> Storage:
    """The storage for one of compressed-tensors' `config_groups`."""
    weights = group.section("weights")
    is_float, bits = weights.word("type") == "FLOAT", weights.size("num_bits")
    storage = _by_elements(weights, is_float, bits, weights.word("strategy"), "block_structure")
    return storage._replace(inputs=_inputs(group.section("input_activations"), "dynamic"))


def quark_storage(scheme: Config) -> Storage:
    """The storage for one of Quark's schemes."""
    if isinstance(scheme.get("weight"), list):
        return Storage("Quark's format in several stages")
    weights = scheme.section("weight")
    kind = weights.word("dtype")
    if not (found := re.fullmatch(r"(FP|U?INT)(4|8)(_E4M3)?", kind)):
        return named_storage(kind) if kind else UNQUANTISED
    strategy = weights.word("qscheme").removeprefix("PER_")
    storage = _by_elements(weights, found[1] == "FP", int(found[2]), strategy, "block_size")
    is_staged = isinstance(scheme.get("input_tensors"), list)
    return storage if is_staged else storage._replace(inputs=_inputs(scheme.section("input_tensors"), "is_dynamic"))


def _by_elements(weights: Config, is_float: bool, bits: int, strategy: str, block_key: str) -> Storage:
    group = _group(weights)
    if not is_float:
        return integers(bits, group)
    if (bits, group) == (4, NVFP4_BLOCK):
        return NVFP4
    if strategy == "TENSOR_GROUP":
        return Storage(f"FP{bits} with two levels of scales", bits=bits)
    if bits != 8:
        return MXFP4 if (bits, group) == (4, MX_BLOCK) else Storage(f"FP{bits}", bits=bits)
    if strategy == "BLOCK" or weights.get(block_key):
        return fp8_in_blocks(_block(weights, block_key))
    if strategy == "CHANNEL" or weights.get("group_size") == -1:
        return FP8_ROWS
    if strategy == "GROUP" or group:
        if group not in BLOCKS:
            raise weights.fault("group_size", "be a power of two up to 128")
        return fp8_in_blocks((1, group), power_of_two=group == MX_BLOCK)
    return FP8_TENSOR if strategy in ("", "TENSOR") else Storage(f"FP8 with scales by {strategy.lower()}", bits=8)


def _inputs(section: Config, dynamic_key: str) -> Inputs:
    if not section.values:
        return "float"
    # Scales for groups of values are found at run time, even where a global one is stored.
    return "dynamic" if section.get(dynamic_key) or section.get("group_size") else "static"


def _group(section: Config) -> int:
    return 0 if section.get("group_size") == -1 else section.count("group_size")  # -1 is a whole row.


def _block(section: Config, key: str) -> tuple[int, int]:
    block = section.items(key)
    if len(block) != 2 or not all(type(length) in (int, float) and length in BLOCKS for length in block):
        raise section.fault(key, "be two powers of two up to 128")
    return int(block[0]), int(block[1])
