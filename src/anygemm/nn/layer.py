"""`Linear`: a module over `nn.linear` that reads and writes block-FP8 and MXFP4 checkpoints."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.nn import Parameter
from typing_extensions import Self

from anygemm.core.checks import check_count, check_flag
from anygemm.core.errors import ArgumentError, bad_argument
from anygemm.core.formats import (
    FLOAT_DTYPES,
    FP4,
    FP4_DTYPES,
    FP8,
    MX_BLOCK,
    PACKED_UE8M0,
    SCALE_DTYPES,
    SCALES_PER_WORD,
    UE8M0,
    Quantized,
    check_block,
    check_dtype,
)
from anygemm.core.integers import ceil_div
from anygemm.core.settings import scoped
from anygemm.core.views import allocate, row_major
from anygemm.nn.dense import linear
from anygemm.nn.operands import WEIGHT_BLOCK
from anygemm.quant.functions import dequantize, quantize

_NAME = "nn.Linear"
_SCALES = "weight_scale_inv"


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` that multiplies in block-scaled FP8, backwards too.

    Args:
        dtype: That of the bias, and of a trainable weight.
        block: The rows and columns that share a scale in a checkpoint, and in a frozen weight. By default 128x128,
            and 1x32 for FP4.
        weight_dtype: `torch.float4_e2m1fn_x2` freezes the weight as MXFP4. It and its scales are then uint8, or
            of the types of the checkpoint that is loaded.
        trainable: Hold a float `weight` and quantise it in each call. Otherwise `weight` is frozen FP8, with the
            FP32 scales `weight_scale_inv`.
    """

    weight_scale_inv: Parameter | None
    block: tuple[int, int]
    _checkpoint_scale_dtype = torch.float32

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        block: tuple[int, int] | None = None,
        weight_dtype: torch.dtype = FP8,
        trainable: bool = False,
    ) -> None:
        sizes = check_count(_NAME, "in_features", in_features), check_count(_NAME, "out_features", out_features)
        check_dtype(_NAME, "the parameters (dtype)", dtype or torch.get_default_dtype(), FLOAT_DTYPES)
        trainable = check_flag(_NAME, "trainable", trainable)
        block = check_format(_NAME, block, weight_dtype, trainable)
        super().__init__(*sizes, bias, device, dtype)
        self._adopt(block, None if trainable else freeze(self.weight, block, weight_dtype))

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 - torch's keyword.
        scales = self.weight_scale_inv
        return linear(input, self.weight if scales is None else (self.weight, scales), self.bias)

    def reset_parameters(self) -> None:
        scales = getattr(self, _SCALES, None)
        if scales is None:
            super().reset_parameters()
            return
        fresh = torch.nn.Linear(self.in_features, self.out_features, self.bias is not None, self.weight.device)
        self.load_state_dict(fresh.state_dict())

    def extra_repr(self) -> str:
        fp4 = f", weight_dtype={FP4}" * self._is_fp4
        return f"{super().extra_repr()}, block={self.block}, trainable={self.weight_scale_inv is None}" + fp4

    @property
    def _is_fp4(self) -> bool:
        return self.weight.dtype in FP4_DTYPES

    def _adopt(self, block: tuple[int, int], frozen: tuple[Parameter, Parameter] | None) -> None:
        """Set up what a `torch.nn.Linear` lacks."""
        self.block = block
        self.register_parameter(_SCALES, None)
        if frozen is not None:
            self.weight, self.weight_scale_inv = frozen

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Casts reach the bias. A frozen weight and its scales only follow it between devices."""
        frozen = () if self.weight_scale_inv is None else (self.weight, self.weight_scale_inv)

        def move(tensor: torch.Tensor) -> torch.Tensor:
            if not any(tensor is kept for kept in frozen):
                return fn(tensor)
            probe = fn(allocate((0,), (1,), tensor.dtype, tensor.device))
            return fn(tensor) if probe.dtype == tensor.dtype else tensor.to(probe.device)

        super()._apply(move, recurse)  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        scales = self.weight_scale_inv
        if scales is not None and scales.dtype != self._checkpoint_scale_dtype and not (keep_vars or self._is_fp4):
            narrow = scales.detach().to(self._checkpoint_scale_dtype)
            if scales.is_meta or torch.equal(narrow.float(), scales):  # They may have been changed since.
                destination[prefix + _SCALES] = narrow

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        weight, scales = state_dict.get(prefix + "weight"), state_dict.get(prefix + _SCALES)
        try:
            (self._check_fp4_checkpoint if self._is_fp4 else self._check_checkpoint)(prefix, weight, scales)
            if self.bias is not None and prefix + "bias" in state_dict:
                _check_entry(prefix + "bias", state_dict[prefix + "bias"], [self.out_features])
        except ArgumentError as error:
            error_msgs.append(str(error))
            return
        entries = {key: value for key, value in state_dict.items() if key != prefix + _SCALES}
        if self.weight_scale_inv is None:
            if scales is not None:
                entries[prefix + "weight"] = thaw(entries[prefix + "weight"], scales.float(), self.weight.dtype)
        elif self._is_fp4:
            if weight is not None and weight.dtype in FLOAT_DTYPES:
                weight, scales = freeze(weight, self.block, FP4)
            elif scales is not None:
                scales = self._unambiguous(scales)
            for name, entry in (("weight", weight), (_SCALES, scales)):
                if entry is not None:
                    entries[prefix + name] = entry
                    _take_form(getattr(self, name), entry)
        else:
            if weight is not None and weight.dtype != FP8:
                entries[prefix + "weight"], scales = freeze(weight, self.block)
            if scales is not None:
                entries[prefix + _SCALES], self._checkpoint_scale_dtype = scales.float(), scales.dtype
        reports = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(entries, prefix, local_metadata, strict, *reports)

    def _unambiguous(self, scales: torch.Tensor) -> torch.Tensor:
        """A product takes the block from the shape of the scales, and a single word along K fits several."""
        if scales.dtype != PACKED_UE8M0 or scales.shape[1] != 1 or self.block[1] == MX_BLOCK:
            return scales
        shifts = 8 * torch.arange(ceil_div(self.in_features, self.block[1]), device=scales.device)
        return ((scales >> shifts) & 255).to(torch.uint8)

    def _check_checkpoint(self, prefix: str, weight: torch.Tensor | None, scales: torch.Tensor | None) -> None:
        """Torch would cast whatever it is given. A frozen layer's two tensors may come from different shards."""
        weight_name, scales_name = prefix + "weight", prefix + _SCALES
        if weight is not None:
            shape = [self.out_features, self.in_features]
            _check_entry(weight_name, weight, shape, (FP8, *FLOAT_DTYPES) if scales is None else (FP8,))
        if scales is not None:
            blocks = f" for block={self.block}"
            _check_entry(scales_name, scales, _scale_shape(self.weight, self.block), (*FLOAT_DTYPES, UE8M0), blocks)
        if self.weight_scale_inv is None and (weight is not None and weight.dtype == FP8) != (scales is not None):
            expected = "come together, as a trainable layer holds their product"
            raise bad_argument(_NAME, f"an FP8 {weight_name} and {scales_name}", expected, "only one")

    def _check_fp4_checkpoint(self, prefix: str, weight: torch.Tensor | None, scales: torch.Tensor | None) -> None:
        shape = [self.out_features, self.in_features]
        if weight is not None and scales is None and getattr(weight, "dtype", None) in FLOAT_DTYPES:
            _check_entry(prefix + "weight", weight, shape, FLOAT_DTYPES)
        elif weight is not None:
            _check_entry(prefix + "weight", weight, list(self.weight.shape), FP4_DTYPES)
        if scales is not None:
            rows, depth = self.block
            depth *= SCALES_PER_WORD if getattr(scales, "dtype", None) == PACKED_UE8M0 else 1
            counts = list(map(ceil_div, shape, (rows, depth)))
            _check_entry(prefix + _SCALES, scales, counts, (*SCALE_DTYPES, torch.uint8), f" for block={self.block}")


def check_format(operation: str, block: tuple[int, int] | None, dtype: torch.dtype, trainable: bool) -> tuple[int, int]:
    """Check how a weight is to be held, and give its block."""
    check_dtype(operation, "the frozen weights (weight_dtype)", dtype, (FP8, FP4))
    if trainable and dtype == FP4:
        raise bad_argument(operation, "trainable", "be False, as only frozen weights can be FP4", trainable)
    if block is None:
        return (1, MX_BLOCK) if dtype == FP4 else WEIGHT_BLOCK
    return check_block(operation, block)


def freeze(weight: torch.Tensor, block: tuple[int, int], dtype: torch.dtype = FP8) -> tuple[Parameter, Parameter]:
    if dtype == FP4:
        data, scales = _fp4_bytes(weight, block)
    elif weight.is_meta:
        data, scales = weight.new_empty(weight.shape, dtype=FP8), weight.new_empty(_scale_shape(weight, block)).float()
    else:
        with _able_backend(weight):
            data, scales = quantize(weight.detach(), block)
    return Parameter(data, requires_grad=False), Parameter(scales.contiguous(), requires_grad=False)


def thaw(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    with _able_backend(data):
        return data.to(dtype) if data.is_meta else dequantize(Quantized(data, scales), dtype)


def _able_backend(weight: torch.Tensor) -> AbstractContextManager[None]:
    """A model that will run on a forced GPU back end is still built and loaded on the CPU. The bits are the same.

    Compile mode would replace its weights with uninitialised memory.
    """
    return scoped(compile_only=False, backend=None) if weight.is_cpu else scoped(compile_only=False)


def _fp4_bytes(weight: torch.Tensor, block: tuple[int, int]) -> list[torch.Tensor]:
    """As uint8, which all of torch's copies and collectives take."""
    rows, columns = weight.shape
    if columns % 2:
        raise bad_argument(_NAME, "in_features", "be even for FP4", columns)
    if weight.is_meta:
        shapes = [rows, columns // 2], _scale_shape(weight, block)
        return [weight.new_empty(shape, dtype=torch.uint8) for shape in shapes]
    with _able_backend(weight):
        return [part.view(torch.uint8) for part in quantize(weight.detach(), block, dtype=FP4)]


def _take_form(parameter: Parameter, entry: torch.Tensor) -> None:
    """Torch would convert the entry to the parameter's type, which means something else."""
    if (parameter.dtype, parameter.shape) != (entry.dtype, entry.shape):
        parameter.data = allocate(entry.shape, row_major(entry.shape), entry.dtype, parameter.device)


def _scale_shape(weight: torch.Tensor, block: tuple[int, int]) -> list[int]:
    return list(map(ceil_div, weight.shape, block))


def _check_entry(
    name: str, entry: object, shape: list[int], dtypes: tuple[torch.dtype, ...] | None = None, why: str = ""
) -> None:
    if not isinstance(entry, torch.Tensor):
        raise bad_argument(_NAME, name, "be a tensor", type(entry).__name__)
    check_dtype(_NAME, name, entry.dtype, dtypes or (entry.dtype,))
    if list(entry.shape) != shape:
        raise bad_argument(_NAME, name, f"have shape {shape}{why}", list(entry.shape))
