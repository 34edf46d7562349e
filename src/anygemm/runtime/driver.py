"""The NVIDIA driver calls that happen once: contexts, loading kernels, asking about clusters."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from cuda.bindings import driver as cuda

from anygemm.core.errors import KernelError

MAX_CLUSTER = 8
_OLDEST_VERSION = 12000  # CUDA 12.0, the first with tensor maps.
_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


def check(result: Sequence[Any], action: str) -> Any:
    """The last value of a driver call's result, or an error that says what failed."""
    if result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError(f"{action} ran out of GPU memory")
    if result[0]:
        raise KernelError(f"{action} failed with {result[0].name}")
    return result[-1]


@functools.cache
def primary_context(index: int) -> Any:
    """The context that torch uses on this device."""
    check(cuda.cuInit(0), "starting the driver")
    device = check(cuda.cuDeviceGet(index), f"finding cuda:{index}")
    return check(cuda.cuDevicePrimaryCtxRetain(device), f"opening cuda:{index}")


def list_gpus() -> list[tuple[str, int]]:
    """Each GPU's name and compute capability, from the driver alone and without creating a context."""
    try:
        check(cuda.cuInit(0), "starting the driver")
    except RuntimeError:  # There is no driver, or no GPU.
        return []
    gpus, attribute = [], cuda.CUdevice_attribute
    for index in range(check(cuda.cuDeviceGetCount(), "counting the GPUs")):
        device = check(cuda.cuDeviceGet(index), f"finding cuda:{index}")
        name = check(cuda.cuDeviceGetName(256, device), f"naming cuda:{index}").partition(b"\0")[0].decode()
        major, minor = (
            check(cuda.cuDeviceGetAttribute(part, device), f"asking cuda:{index} for its architecture")
            for part in (
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
        gpus.append((name, 10 * major + minor))
    return gpus


@contextlib.contextmanager
def on_device(index: int) -> Iterator[None]:
    check(cuda.cuCtxPushCurrent(primary_context(index)), f"selecting cuda:{index}")
    try:
        yield
    finally:
        cuda.cuCtxPopCurrent()


def load_function(index: int, image: bytes, name: str, max_shared_memory: int) -> Any:
    """Load machine code or PTX. It stays loaded, as captured graphs may refer to it."""
    with on_device(index):
        loaded = cuda.cuModuleLoadData(image)
        module = check(loaded, f"loading {name}{_describe_driver() if loaded[0] else ''}")
        function = check(cuda.cuModuleGetFunction(module, name.encode()), f"finding {name}")
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cuda.cuFuncSetAttribute(function, limit, max_shared_memory), f"reserving shared memory for {name}")
    return function


@functools.cache
def captures_dependent_launch() -> bool:
    """CUDA graphs have programmatic dependencies from 12.3."""
    return bool(check(cuda.cuDriverGetVersion(), "asking the driver for its version") >= 12030)


def _describe_driver() -> str:
    major, minor = divmod(cuda.cuDriverGetVersion()[1] // 10, 100)
    return f" (the driver is CUDA {major}.{minor}, and cannot load the code of a ptxas from a later major release)"


@functools.cache
def tensor_map_encoder() -> Any:
    """`cuTensorMapEncodeTiled` through ctypes, as cuda-bindings would put the map in a misaligned Python object."""
    address = check(cuda.cuGetProcAddress(b"cuTensorMapEncodeTiled", _OLDEST_VERSION, 0)[:2], "finding TMA's functions")
    pointer, number = ctypes.c_void_p, ctypes.c_int
    signature = ctypes.PYFUNCTYPE(number, pointer, number, number, *[pointer] * 5, *[number] * 4)
    return signature(int(address))


def launch_config(grid: int, threads: int, shared_memory: int, cluster: int | None, dependent: bool) -> Any:
    attributes = []
    if cluster is not None:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(attribute)
    if dependent:
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_memory
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def cluster_capacity(index: int, shared_memory: int) -> tuple[int, ...]:
    """How many clusters of 1, 2, ... CTAs fit at once, at one CTA an SM. It varies between cards of one model."""
    function = load_function(index, _EMPTY_KERNEL, "empty", shared_memory)
    with on_device(index):
        configs = [launch_config(size, 32, shared_memory, size, False) for size in range(1, MAX_CLUSTER + 1)]
        return tuple(check(cuda.cuOccupancyMaxActiveClusters(function, c), "counting clusters") for c in configs)
