"""The formats in which checkpoints store weights, and the ways in which configs spell them."""

from typing import NamedTuple

from anygemm.core.dtypes import UE8M0
from anygemm.formats.records import BLOCK_FP8, BLOCKS, MX_BLOCK, MXFP4, WHOLE_AXIS, Format
from anygemm.models.config import Config


class Storage(NamedTuple):
    label: str  # For reports.
    format: Format | None = None  # None if anygemm has no kernels for it.

    @property
    def is_quantised(self) -> bool:
        return self.label != UNQUANTISED.label

    @property
    def power_of_two(self) -> bool:
        """Whether the scales are powers of two, though a checkpoint or an engine may hold them as FP32."""
        return self.format is not None and self.format.scale == UE8M0


def _fp8_in_blocks(block: tuple[int, int], power_of_two: bool = False) -> Storage:
    label, stored = f"FP8 in blocks of {block[0]}x{block[1]}", BLOCK_FP8._replace(block=block)
    return Storage(f"{label}, UE8M0 scales", stored._replace(scale=UE8M0)) if power_of_two else Storage(label, stored)


UNQUANTISED = Storage("not quantised", BLOCK_FP8)  # With the format that it would be quantised to.
_MXFP4 = Storage("MXFP4", MXFP4)
_FP8_TENSOR = Storage("FP8 with one scale", BLOCK_FP8._replace(block=(WHOLE_AXIS, WHOLE_AXIS)))
_FP8_ROWS = Storage("FP8 with a scale for each row", BLOCK_FP8._replace(block=(1, WHOLE_AXIS)))
_FP8_BLOCKS = _fp8_in_blocks((128, 128))
_BY_NAME = {
    "MXFP4": _MXFP4,
    "MXFP8": _fp8_in_blocks((1, MX_BLOCK), power_of_two=True),
    "FP8": _FP8_TENSOR,
    "FBGEMM_FP8": _FP8_ROWS,
    "FP8_PER_CHANNEL_PER_TOKEN": _FP8_ROWS,
    "FP8_PB_WO": _FP8_BLOCKS,
    "FP8_BLOCK_SCALES": _FP8_BLOCKS,
    **dict.fromkeys(("BF16", "BFLOAT16", "FP16", "FLOAT16"), UNQUANTISED),
}


def named_storage(name: str) -> Storage:
    """The storage for a method or algorithm with no options. An unknown one keeps its name, and has no format."""
    return _BY_NAME.get(name, Storage(name))


def fp8_storage(section: Config) -> Storage:
    """The storage for a section with `"quant_method": "fp8"`."""
    kind = section.word("fmt").removeprefix("TORCH.").removeprefix("FLOAT8_")
    if kind not in ("", "E4M3", "E4M3FN"):
        return Storage(f"FP8 as {kind}")
    # transformers defaults to 128x128 blocks, but always saves the key. So an activation scheme with no block size
    # comes from AutoFP8, which has one scale a tensor.
    defaults = {} if section.get("activation_scheme") else {"weight_block_size": [128, 128]}
    if not section.with_defaults(defaults).items("weight_block_size"):
        return _FP8_TENSOR
    block = _block(section.with_defaults(defaults), "weight_block_size")
    return _fp8_in_blocks(block, section.word("scale_fmt") == "UE8M0")


def expert_storage(section: Config) -> Storage | None:
    """The routed experts' storage, if DeepSeek-V4's keys say that it is not FP8 like the other weights'."""
    name = section.word("moe_quant_algo") or section.word("store_dtype") or section.word("expert_dtype")
    return None if name in ("", "FP8") else named_storage("MXFP4" if name == "FP4" else name)


def scheme_storage(weights: Config) -> Storage:
    """The storage for the `weights` section of a group in compressed-tensors."""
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
        return _fp8_in_blocks(_block(weights, "block_structure"))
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
