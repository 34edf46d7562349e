"""`Linear`: a module over `nn.linear` that reads and writes FP8 and FP4 checkpoints."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Parameter
from typing_extensions import Self

from anygemm.core.checks import check_count, check_dtype, check_flag
from anygemm.core.dtypes import FLOAT_DTYPES, FP8, UE8M0
from anygemm.core.errors import ArgumentError
from anygemm.core.views import allocate, row_major
from anygemm.formats.records import Block
from anygemm.gemm import functions as gemm
from anygemm.nn.autograd import result_dtype
from anygemm.nn.checkpoints import check_entries, restore_axes
from anygemm.nn.converted import Converted
from anygemm.nn.dense import is_inference, linear
from anygemm.nn.frozen import LAYER, SCALES, WEIGHT, check_format, explicit_scales, freeze, thaw, widen, without_casts
from anygemm.nn.libraries import guard_libraries
from anygemm.nn.pairing import MissingHalf, Pairing, half_loaded
from anygemm.nn.sharded import freeze_sharded, is_sharded, sharded_linear


class Linear(Converted, torch.nn.Linear):
    """A `torch.nn.Linear` that multiplies in block-scaled FP8, backwards too.

    Despite its name, `weight_scale_inv` multiplies the data. Its shape is the weight's divided by `block`, rounded up.
    A checkpoint's scales may be FP32, BF16, FP16, `float8_e8m0fnu` or its bytes, and a frozen layer's `state_dict`
    returns them in that dtype. Those of whole rows or of the tensor need no axes of length 1. Any other dtype or shape
    fails `load_state_dict`, and leaves the layer as it was.

    An MXFP4 `weight` has shape [out_features, in_features / 2], and integer scales are UE8M0 exponents. The input's
    gradient then goes through a temporary FP32 copy of the weight, quantised to FP8.

    A frozen layer raises when it is called or saved after only one of its weight and scales was loaded, replaced or
    written. Scales that were loaded can still be changed in place. Torch keeps no record of a write through `.data`, so
    a loader that uses it must check its own keys. A compiled layer notices a direct write at the next `eval()`,
    `train()` or `to()`.

    Args:
        dtype: That of the bias, and of a trainable weight.
        block: The rows and columns that share a scale in a checkpoint, and in a frozen weight. By default 128x128,
            and 1x32 for FP4. FP8 may take (1, None) for a scale in each row, or (None, None) for a single one.
        weight_dtype: `torch.float4_e2m1fn_x2` freezes the weight as MXFP4. It and its scales are then uint8, or
            of the types of the checkpoint that is loaded.
        scale_dtype: As in `anygemm.quantize`. `torch.float8_e4m3fn` makes FP4 NVFP4, whose scales are held and loaded
            as `anygemm.prepare` gives them. `torch.float8_e8m0fnu` makes FP8 in blocks of (1, 32) MXFP8.
        trainable: Hold a float `weight` and quantise it in each call. Otherwise `weight` is frozen FP8, with the
            FP32 scales `weight_scale_inv`.
    """

    _weight_names = (WEIGHT,)
    _PLAIN = torch.nn.Linear

    weight_scale_inv: Parameter | None
    _pairing: Pairing
    _checkpoint_scale_dtype = torch.float32

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        block: Block | None = None,
        weight_dtype: torch.dtype = FP8,
        scale_dtype: torch.dtype | None = None,
        trainable: bool = False,
    ) -> None:
        sizes = check_count(LAYER, "in_features", in_features), check_count(LAYER, "out_features", out_features)
        check_dtype(LAYER, "the parameters (dtype)", dtype or torch.get_default_dtype(), FLOAT_DTYPES)
        trainable = check_flag(LAYER, "trainable", trainable)
        sides = check_format(LAYER, block, weight_dtype, scale_dtype, trainable)
        super().__init__(*sizes, bias, device, dtype)
        self._scale_dtype = scale_dtype
        self._adopt(sides, None if trainable else freeze(self.weight, sides, weight_dtype, scale_dtype), Pairing())
        self._pairing.is_blank = True

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 - torch's keyword.
        weight, scales, bias = self._tensor(WEIGHT), self._tensor(SCALES), self._tensor("bias")
        if scales is not None and (missing := self._pairing.find_missing(weight, scales, is_call=True)):
            raise half_loaded(missing)
        if is_sharded(weight):
            return sharded_linear(input, weight, scales, bias, self.block)
        if scales is None:
            return linear(input, weight, bias)
        pair = weight, explicit_scales(weight, scales, self.block)
        if is_inference(input):
            return gemm.linear(input, pair, bias, out_dtype=result_dtype(input))
        return linear(input, pair, bias)

    def reset_parameters(self) -> None:
        scales = getattr(self, SCALES, None)
        if scales is None:
            super().reset_parameters()
            return
        fresh = torch.nn.Linear(self.in_features, self.out_features, self.bias is not None, self.weight.device)
        self.load_state_dict(fresh.state_dict())
        self._pairing.is_blank = True

    def train(self, mode: bool = True) -> Self:
        self._settle()  # For a compiled model, whose forward pass sees only what was settled before it.
        return super().train(mode)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._describe_format()}"

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_pairing": Pairing()} | state)  # type: ignore[no-untyped-call]
        self._track_frozen()

    @property
    def _widens_scales(self) -> bool:
        """FP8's are held in FP32, as the kernels read them. The others stay as the checkpoint has them."""
        return self._weight_dtype == FP8

    def _adopt(self, block: tuple[int, int], frozen: tuple[Parameter, Parameter] | None, pairing: Pairing) -> None:
        """Set up what a `torch.nn.Linear` lacks."""
        self.block, self._pairing, self._float_dtype = block, pairing, self.weight.dtype
        self.register_parameter(SCALES, None)
        if frozen is not None:
            self.weight, self.weight_scale_inv = frozen
        pairing.is_blank = self.weight.is_meta
        self._track_frozen()

    def _track_frozen(self, resample: bool = False) -> None:
        if self.weight_scale_inv is not None:
            self._pairing.stamp(self.weight, self.weight_scale_inv, resample)
            guard_libraries()

    def _settle(self) -> None:
        if self.weight_scale_inv is not None:
            self._pairing.settle(self.weight, self.weight_scale_inv)

    def _find_missing(self) -> str | None:
        scales = self.weight_scale_inv
        return None if scales is None else self._pairing.find_missing(self.weight, scales)

    def _check_whole(self, prefix: str = "") -> None:
        if missing := self._find_missing():
            raise half_loaded(missing, prefix)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Casts reach the bias. A frozen weight and its scales only follow it between devices."""
        frozen = () if self.weight_scale_inv is None else (self.weight, self.weight_scale_inv)
        was_meta = any(tensor.is_meta for tensor in frozen)
        self._settle()
        super()._apply(without_casts(fn, frozen[:1], frozen[1:]), recurse)  # type: ignore[no-untyped-call]
        self._follow_cast(fn)
        self._track_frozen(resample=was_meta)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        scales = self.weight_scale_inv
        if missing := self._find_missing():  # An error here would stop loaders, which ask for the keys between shards.
            destination[prefix + missing] = MissingHalf.of(getattr(self, missing), missing, prefix)
        elif (
            scales is not None
            and scales.dtype != self._checkpoint_scale_dtype
            and self._widens_scales
            and not keep_vars
        ):
            dtype = self._checkpoint_scale_dtype
            narrow = scales.detach().to(UE8M0 if dtype == torch.uint8 else dtype).view(dtype)
            if scales.is_meta or torch.equal(widen(narrow), scales):  # They may have been changed since.
                destination[prefix + SCALES] = narrow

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
        entries = {key: entry for key, entry in state_dict.items() if not isinstance(entry, MissingHalf)}
        try:
            restore_axes(entries, prefix + SCALES, (self.out_features, self.in_features))
            check_entries(self, entries, prefix)
        except ArgumentError as error:
            error_msgs.append(str(error))
            return
        self._settle()
        self._fit_entries(entries, prefix)
        reports = missing_keys, unexpected_keys, error_msgs
        super()._load_from_state_dict(entries, prefix, local_metadata, strict, *reports)
        if self.weight_scale_inv is not None:
            names = [name for name in (WEIGHT, SCALES) if prefix + name in entries and not getattr(self, name).is_meta]
            self._pairing.record_load(names, self.weight, self.weight_scale_inv)

    def _fit_entries(self, entries: dict[str, Any], prefix: str) -> None:
        """Bring a checkpoint's weight and scales into the form in which the layer holds them."""
        weight, scales = entries.pop(prefix + WEIGHT, None), entries.pop(prefix + SCALES, None)
        if self.weight_scale_inv is None:
            if scales is not None:
                weight, scales = thaw(weight, scales, self.weight.dtype), None
        elif weight is not None and weight.dtype in FLOAT_DTYPES and is_sharded(weight):
            weight, scales = freeze_sharded(
                weight, self.block, self._weight_dtype, self._scale_dtype, self.weight_scale_inv
            )
        elif weight is not None and weight.dtype in FLOAT_DTYPES:
            weight, scales = freeze(weight, self.block, self._weight_dtype, self._scale_dtype)
        if scales is not None and self._widens_scales:
            scales, self._checkpoint_scale_dtype = widen(scales), scales.dtype
        for name, entry in ((WEIGHT, weight), (SCALES, scales)):
            if entry is not None:
                entries[prefix + name] = entry
                if not self._widens_scales:
                    _take_form(getattr(self, name), entry)


def _take_form(parameter: Parameter, entry: torch.Tensor) -> None:
    """Torch would convert the entry to the parameter's type, which means something else."""
    if (parameter.dtype, parameter.shape) != (entry.dtype, entry.shape):
        parameter.data = allocate(entry.shape, row_major(entry.shape), entry.dtype, parameter.device)
