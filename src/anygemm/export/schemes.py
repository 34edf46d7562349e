"""The kinds of checkpoint that we write: their tensors, and the `quantization_config` that describes them.

Loaders share one spelling of block FP8, DeepSeek's. For the others they share only compressed-tensors'.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from anygemm.core.dtypes import FP4, FP8
from anygemm.formats.records import MX_BLOCK, NVFP4_BLOCK, WHOLE_AXIS

# Where transformers would misread a checkpoint, it mostly does so with no error. It validates these fields and
# engines do not, so a remark in one makes it refuse, and its error shows the remark.
_REMARK = " (needs anygemm in transformers)"
_REMARKED_FIELDS = {"scale_fmt": "float", "quantization_status": "compressed"}
STORED_FLOATS = ("BF16", "F16", "F32")  # As safetensors names them.


class Scheme(NamedTuple):
    dtype: torch.dtype
    block: tuple[int, int]

    @property
    def label(self) -> str:
        names = {MXFP4: "MXFP4", NVFP4: "NVFP4", FP8_ROWS: "FP8 by row or tensor"}
        return names.get(self, f"FP8 in blocks of {self.block[0]}x{self.block[1]}")

    @property
    def parts(self) -> tuple[str, str]:
        """The ends of the names of a module's data and scales."""
        data = "weight_packed" if self.dtype == FP4 else "weight"
        return data, "weight_scale" if self in COMPRESSED_TENSORS else "weight_scale_inv"

    def divides(self, rows: int, columns: int) -> bool:
        return rows % self.block[0] == 0 and (self.block[1] == WHOLE_AXIS or columns % self.block[1] == 0)

    def config(self, left: Iterable[str], needs_anygemm: bool, only_experts: bool = False) -> dict[str, Any]:
        """`left` names the linear layers and experts that stay in floating point."""
        if self in COMPRESSED_TENSORS:
            config, field = _compressed_config(self, left, only_experts), "quantization_status"
        else:
            config, field = _fp8_config(left, self.block), "scale_fmt"
        return config | ({field: _REMARKED_FIELDS[field] + _REMARK} if needs_anygemm else {})


MXFP4 = Scheme(FP4, (1, MX_BLOCK))
NVFP4 = Scheme(FP4, (1, NVFP4_BLOCK))
MXFP8 = Scheme(FP8, (1, MX_BLOCK))
FP8_ROWS = Scheme(FP8, (1, WHOLE_AXIS))
# Each one's format in compressed-tensors, and how its weights are grouped.
COMPRESSED_TENSORS: dict[Scheme, tuple[str, dict[str, Any]]] = {
    MXFP4: ("mxfp4-pack-quantized", {"strategy": "group", "group_size": MX_BLOCK, "scale_dtype": "torch.uint8"}),
    NVFP4: ("nvfp4-pack-quantized", {"strategy": "tensor_group", "group_size": NVFP4_BLOCK, "scale_dtype": str(FP8)}),
    FP8_ROWS: ("float-quantized", {"strategy": "channel"}),
}


def block_fp8(side: int) -> Scheme:
    return Scheme(FP8, (side, side))


def without_remark(config: Mapping[str, Any]) -> dict[str, Any]:
    remarked = {field: value for field, value in _REMARKED_FIELDS.items() if config.get(field) == value + _REMARK}
    return {**config, **remarked}


def _fp8_config(left: Iterable[str], block: tuple[int, int]) -> dict[str, Any]:
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": list(block),
        "modules_to_not_convert": list(left),
    }


def _compressed_config(scheme: Scheme, left: Iterable[str], only_experts: bool) -> dict[str, Any]:
    names = list(left)
    # Engines ask about each expert's projections, under names of their own.
    experts = [rf"re:{re.escape(name)}(\.|$)" for name in names if name.endswith(".experts")]
    others = [r"re:(?!.*\.experts(\.|$))"] if only_experts else names
    name, grouping = COMPRESSED_TENSORS[scheme]
    numbers = {"type": "float", "num_bits": 4 if scheme.dtype == FP4 else 8, "symmetric": True}
    group = {"targets": ["Linear"], "weights": numbers | grouping | {"dynamic": False}}
    if scheme.dtype == FP8:
        group["input_activations"] = numbers | {"strategy": "token", "dynamic": True}
    return {
        "quant_method": "compressed-tensors",
        "format": name,
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": others + experts,
    }
