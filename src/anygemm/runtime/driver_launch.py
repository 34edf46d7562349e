"""Launch through the NVIDIA driver. Everything but the addresses and the stream is prepared once.

Triton's own launcher needs a C compiler, and more host time than a small GEMM takes on the GPU.
"""

import ctypes
import functools
import struct
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from anygemm.core.device import Device
from anygemm.core.errors import KernelError
from anygemm.core.integers import align
from anygemm.core.views import ALIGNMENT
from anygemm.primitives import releases
from anygemm.runtime import compiler, driver
from anygemm.runtime.backends import describe_device
from anygemm.runtime.kernels import KernelCall, Long, Pointer, TensorMap, is_constant

_MAP_BYTES = 128
_MAP_ALIGNMENT = 128  # The driver asks for 64, and from CUDA 13 its header for 128.
_MAP_TYPES = {
    torch.uint8: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    torch.float8_e4m3fn: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
    torch.float16: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
    torch.bfloat16: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
    torch.float32: cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
}
_SWIZZLES = {width: cuda.CUtensorMapSwizzle(code) for width, code in {32: 1, 64: 2, 128: 3}.items()}


class _Loaded(NamedTuple):
    function: Any
    binary: compiler.Binary


_loaded: dict[Hashable, _Loaded] = {}


class _Parameters(NamedTuple):
    """A launch's parameters as 64-bit words, and where each call must patch in addresses."""

    words: tuple[int, ...]
    pointers: tuple[tuple[int, int, int], ...]  # For each pointer: its index in `words`, its slot and its offset.
    maps: tuple[TensorMap, ...]  # TMA descriptors come after all the words.

    @classmethod
    def of(cls, arguments: Sequence[Any]) -> "_Parameters":
        words: list[int] = []
        pointers, maps = [], []
        for value in arguments:
            if value is None:
                continue
            if isinstance(value, int):
                words.append(value)
            elif isinstance(value, Long):
                words.append(value.value)
            elif isinstance(value, TensorMap):
                maps.append(value)
            elif isinstance(value, Pointer):
                pointers.append((len(words), value.view.slot, value.view.offset))
                words.append(0)
            elif isinstance(value, float):
                words.append(int.from_bytes(struct.pack("<f", value), "little"))
            elif not is_constant(value):
                words.append(value.value)
        return cls((*words, *(0,) * releases.HIDDEN_POINTERS), tuple(pointers), tuple(maps))


class _Arguments:
    """The parameter memory of one launch in progress."""

    __slots__ = ("address", "config", "map_memory", "maps", "pointers", "stream", "table", "words")

    def __init__(self, parameters: _Parameters, config: Any, addresses: Sequence[int]) -> None:
        words, self.pointers, maps = parameters
        self.config = config
        self.stream = 0
        self.words = (ctypes.c_uint64 * len(words))()
        self.words[:] = list(words)
        self.map_memory = ctypes.create_string_buffer(_MAP_BYTES * len(maps) + _MAP_ALIGNMENT)
        first_map = align(ctypes.addressof(self.map_memory), _MAP_ALIGNMENT)
        places = range(first_map, first_map + _MAP_BYTES * len(maps), _MAP_BYTES)
        self.maps = []
        for tensor_map, place in zip(maps, places, strict=True):
            slot, offset = tensor_map.view.slot, tensor_map.view.offset
            _encode(place, tensor_map, addresses[slot] + offset)
            if tensor_map.is_used:
                self.maps.append((cuda.CUtensorMap(_ptr=place), slot, offset))
        first_word = ctypes.addressof(self.words)
        self.table = (ctypes.c_uint64 * (len(words) + len(maps)))()
        self.table[:] = [*range(first_word, first_word + 8 * len(words), 8), *places]
        self.address = ctypes.addressof(self.table)


class DriverLaunch:
    __slots__ = ("_context", "_function", "_geometry", "_idle", "_index", "_name", "_parameters")

    def __init__(self, call: KernelCall, target: Device, device: torch.device) -> None:
        self._name = call.name
        self._index = device.index
        self._context = int(driver.primary_context(device.index))
        self._parameters = _Parameters.of(call.flat_arguments)
        key = compiler.variant(call, target), device.index
        if (loaded := _loaded.get(key)) is None:
            loaded = _loaded[key] = _load(call, target, device)
        self._function, binary = loaded
        self._geometry = (
            call.grid,
            binary.threads,
            max(binary.shared_memory, call.shared_memory),
            call.cluster if call.cluster > 1 else None,
            call.starts_early and driver.captures_dependent_launch(),
        )
        self._idle: list[_Arguments] = []  # A thread takes one for a launch, so none is ever shared.

    def run(self, tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> None:
        if int(cuda.cuCtxGetCurrent()[1]) != self._context:  # Another device is selected, or the thread is new.
            with driver.on_device(self._index):
                self.run(tensors, addresses)
            return
        try:
            arguments = self._idle.pop()
        except IndexError:
            arguments = _Arguments(self._parameters, driver.launch_config(*self._geometry), addresses)
        words = arguments.words
        for index, slot, offset in arguments.pointers:
            words[index] = addresses[slot] + offset
        for tensor_map, slot, offset in arguments.maps:
            if (result := cuda.cuTensorMapReplaceAddress(tensor_map, addresses[slot] + offset))[0]:
                driver.check(result, f"addressing an operand of {self._name}")
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        if stream != arguments.stream:
            arguments.config.hStream = arguments.stream = stream
        result = cuda.cuLaunchKernelEx(arguments.config, self._function, arguments.address, 0)
        self._idle.append(arguments)
        if result[0]:
            driver.check(result, f"launching {self._name}")


def _load(call: KernelCall, target: Device, device: torch.device) -> _Loaded:
    """The order of Triton's parameters is not a stable interface, so their sizes are checked against the PTX."""
    binary = compiler.compile_call(call, target)
    card = describe_device(device)
    image = binary.code if target.arch == card.arch else binary.ptx.encode() + b"\0"
    expected, actual = _sizes(call), releases.parameter_sizes(binary.ptx)
    if expected != actual:
        raise KernelError(f"{call.name} was compiled with parameters of {actual} bytes, not {expected}")
    return _Loaded(driver.load_function(device.index, image, binary.name, card.shared_memory), binary)


def _sizes(call: KernelCall) -> list[int]:
    """The bytes of each parameter."""
    types = [compiler.parameter(value).type for value in call.flat_arguments if not is_constant(value)]
    maps = sum(isinstance(value, TensorMap) for value in call.flat_arguments)
    return (
        [4 if each in ("i32", "fp32") else 8 for each in types] + [8] * releases.HIDDEN_POINTERS + [_MAP_BYTES] * maps
    )


def _encode(place: int, tensor_map: TensorMap, address: int) -> None:
    view = tensor_map.view
    layout = _map_layout(view.shape, view.strides, view.dtype.itemsize)
    box = _map_box((*tensor_map.box[::-1], tensor_map.matrices)[: view.ndim], view.dtype.itemsize)
    if status := driver.tensor_map_encoder()(place, _MAP_TYPES[view.dtype], view.ndim, address, *layout, *box):
        driver.check((cuda.CUresult(status),), f"describing a tensor of shape {list(view.shape)} to TMA")


@functools.lru_cache(maxsize=64)
def _map_layout(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[Any, ...]:
    lengths = shape[::-1]  # The driver lists the innermost axis first.
    pitches = [
        stride * size if length > 1 else align(lengths[0] * size, ALIGNMENT)
        for length, stride in zip(lengths[1:], strides[-2::-1], strict=True)
    ]
    return (ctypes.c_uint64 * len(shape))(*lengths), (ctypes.c_uint64 * len(shape))(*pitches)


@functools.lru_cache(maxsize=1024)
def _map_box(sides: tuple[int, ...], size: int) -> tuple[Any, ...]:
    return (
        (ctypes.c_uint32 * len(sides))(*sides),
        (ctypes.c_uint32 * len(sides))(*[1] * len(sides)),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        _SWIZZLES[sides[0] * size],
        cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
