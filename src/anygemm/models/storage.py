"""The formats in which checkpoints store weights, and the ways in which configs spell them."""

from typing import NamedTuple

from anygemm.formats.records import BLOCKS, MX_BLOCK, WHOLE_AXIS
from anygemm.models.config import Config


class Storage(NamedTuple):
    label: str
    block: tuple[int, int] | None = None  # None where anygemm cannot multiply it.
    power_of_two: bool = False
    is_fp4: bool = False

    @property
    def is_quantised(self) -> bool:
        return self.label != UNQUANTISED.label


UNQUANTISED = Storage("not quantised", (128, 128))  # With the block that `quantize` would be given.
_MXFP4 = Storage("MXFP4", (1, MX_BLOCK), power_of_two=True, is_fp4=True)
_FP8_TENSOR = Storage("FP8 with one scale", (WHOLE_AXIS, WHOLE_AXIS))
_FP8_ROWS = Storage("FP8 with a scale for each row", (1, WHOLE_AXIS))
_FP8_BLOCKS = Storage("FP8 in blocks of 128x128", (128, 128))
_BY_NAME = {
    "MXFP4": _MXFP4,
    "MXFP8": Storage("FP8 in blocks of 1x32, UE8M0 scales", (1, MX_BLOCK), power_of_two=True),
    "FP8": _FP8_TENSOR,
    "FBGEMM_FP8": _FP8_ROWS,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROWS,
    "FP8_PB_WO": _FP8_BLOCKS,
    "FP8_BLOCK_SCALES": _FP8_BLOCKS,
    **dict.fromkeys(("BF16", "BFLOAT16", "FP16", "FLOAT16"), UNQUANTISED),
}


def named_storage(name: str) -> Storage:
    """That of a method or algorithm with no options. An unknown one keeps its name, and has no block."""
    return _BY_NAME.get(name, Storage(name))


def fp8_storage(section: Config) -> Storage:
    """That of `"quant_method": "fp8"`."""
    kind = section.word("fmt").removeprefix("TORCH.").removeprefix("FLOAT8_")
    if kind not in ("", "E4M3", "E4M3FN"):
        return Storage(f"FP8 as {kind}")
    # transformers has blocks by default, but saves them too. AutoFP8 saves only its activation scheme, and has none.
    defaults = {} if section.get("activation_scheme") else {"weight_block_size": [128, 128]}
    if not section.with_defaults(defaults).items("weight_block_size"):
        return _FP8_TENSOR
    block = _block(section.with_defaults(defaults), "weight_block_size")
    return _fp8_in_blocks(block, section.word("scale_fmt") == "UE8M0")


def expert_storage(section: Config) -> Storage | None:
    """What DeepSeek-V4's keys say of the routed experts, if they are not in FP8 as the rest is."""
    name = section.word("moe_quant_algo") or section.word("store_dtype") or section.word("expert_dtype")
    return None if name in ("", "FP8") else named_storage("MXFP4" if name == "FP4" else name)


def scheme_storage(weights: Config) -> Storage:
    """That of the `weights` of a group in compressed-tensors."""
    bits, strategy = weights.size("num_bits"), weights.word("strategy")
    group = 0 if weights.get("group_size") == -1 else weights.count("group_size")  # -1 is a whole row.
    if weights.word("type") != "FLOAT":
        return Storage(f"INT{bits}")
    if (bits, group) == (4, 16):
        return Storage("NVFP4")
    if strategy == "TENSOR_GROUP":
        return Storage(f"FP{bits} with two levels of scales")
    if bits != 8:
        return _MXFP4 if (bits, group) == (4, MX_BLOCK) else Storage(f"FP{bits}")
    if strategy == "BLOCK" or weights.get("block_structure"):
        return _fp8_in_blocks(_block(weights, "block_structure"), power_of_two=False)
    if strategy == "CHANNEL" or weights.get("group_size") == -1:
        return _FP8_ROWS
    if strategy == "GROUP" or group:
        if group not in BLOCKS:
            raise weights.fault("group_size", "be a power of two up to 128")
        return _fp8_in_blocks((1, group), power_of_two=group == MX_BLOCK)
    return _FP8_TENSOR if strategy in ("", "TENSOR") else Storage(f"FP8 with scales by {strategy.lower()}")


def _block(section: Config, key: str) -> tuple[int, int]:
    block = section.items(key)
    if len(block) != 2 or not all(type(length) in (int, float) and length in BLOCKS for length in block):
        raise section.fault(key, "be two powers of two up to 128")
    return int(block[0]), int(block[1])


def _fp8_in_blocks(block: tuple[int, int], power_of_two: bool) -> Storage:
    return Storage(f"FP8 in blocks of {block[0]}x{block[1]}" + ", UE8M0 scales" * power_of_two, block, power_of_two)
