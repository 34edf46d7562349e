"""A weight's format and shape, from the types and shapes of the tensors that hold it."""

from anygemm.core.integers import ceil_div
from anygemm.formats.records import BLOCKS, MX_BLOCK, NVFP4_BLOCK
from anygemm.models.modules import Module, Tensor
from anygemm.models.sources.headers import HeaderError
from anygemm.models.storage import FP8_ROWS, FP8_TENSOR, MXFP4, NVFP4, UNQUANTISED, Storage, fp8_in_blocks, integers

Shape = tuple[int, ...]

_FLOATS = ("BF16", "F16", "F32", "F64")
_EXPONENTS = ("F8_E8M0", "U8")
_SCALES = ("weight_scale_inv", "weight_scale", "scale_inv", "scale", "scales")


def stored_weight(module: Module, stated: Storage) -> tuple[Storage, Shape]:
    """The shape counts values. The config's `stated` format only settles what the tensors leave open."""
    data, scales = module.data, next((module.parts[part] for part in _SCALES if part in module.parts), None)
    if data.dtype in _FLOATS:
        return UNQUANTISED, data.shape
    if data.dtype.startswith("F8_"):
        storage, shape = _fp8(data, scales, stated), data.shape
    elif scales and (found := _fp4(module, scales) or _integers(module, scales, stated)):
        storage, shape = found
    else:
        raise HeaderError(f"{module.name} is packed as {data.dtype} in a way that does not show its shape")
    if storage.scheme == stated.scheme:
        return storage._replace(inputs=stated.inputs), shape
    is_static = storage.scheme in ("fp8_tensor", "fp8_rows") and "input_scale" in module.parts
    return storage._replace(inputs="static") if is_static else storage, shape


def _fp8(data: Tensor, scales: Tensor | None, stated: Storage) -> Storage:
    if data.dtype != "F8_E4M3":
        return Storage(f"FP8 as {data.dtype.removeprefix('F8_')}", bits=8)
    if scales is None:
        return Storage("FP8 with no scales", bits=8)
    *experts, n, k = data.shape
    counts = scales.shape[len(experts) :]
    if stated.format and stated.scheme in ("fp8_block", "mxfp8") and counts == _counts(n, k, stated.format.block):
        rows, depth = stated.format.block
        return fp8_in_blocks((rows, depth), stated.power_of_two or scales.dtype in _EXPONENTS)
    if all(count == 1 for count in counts):
        return FP8_TENSOR
    if counts in ((n,), (n, 1)) or (experts and counts == (1, k)):  # A stack may be transposed.
        return FP8_ROWS
    for block in ((rows, depth) for rows in BLOCKS for depth in BLOCKS):
        if counts == _counts(n, k, block):
            return fp8_in_blocks(block, scales.dtype in _EXPONENTS)
    return Storage(f"FP8 with scales of shape {list(counts)}", bits=8)


def _counts(n: int, k: int, block: tuple[int, ...]) -> Shape:
    return ceil_div(n, block[0]), ceil_div(k, block[1])


def _fp4(module: Module, scales: Tensor) -> tuple[Storage, Shape] | None:
    data = module.data
    if data.dtype not in ("U8", "I8", "F4") or scales.dtype not in ("F8_E4M3", *_EXPONENTS):
        return None
    storage, block = (NVFP4, NVFP4_BLOCK) if scales.dtype == "F8_E4M3" else (MXFP4, MX_BLOCK)
    # Each scale covers one block, along whichever axis has fewer scales than bytes. gpt-oss gives blocks an axis.
    lengths = data.shape[: len(scales.shape)]
    axes = [axis for axis, pair in enumerate(zip(lengths, scales.shape, strict=False)) if pair[0] != pair[1]] or [-1]
    if len(axes) > 1 or len(scales.shape) < 2 or scales.numel * block != 2 * data.size:
        return None
    shape = list(scales.shape)
    shape[axes[0]] *= block
    return storage, tuple(shape)


def _integers(module: Module, scales: Tensor, stated: Storage) -> tuple[Storage, Shape] | None:
    data = module.data
    if data.dtype == "I8" and scales.dtype in _FLOATS and stated.bits in (0, 8, 16):
        return integers(8), data.shape
    if data.dtype not in ("I32", "U32") or stated.format or not stated.bits or len(scales.shape) < 2:
        return None
    # GPTQ and AWQ pack along different axes, but both have a column of scales for each output.
    leading = (*scales.shape[:-2], scales.shape[-1]) if module.data_part == "qweight" else data.shape[:-1]
    return stated, (*leading, data.numel * 32 // stated.bits // max(Tensor(leading).numel, 1))
