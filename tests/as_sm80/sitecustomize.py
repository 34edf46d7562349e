"""On PYTHONPATH, this tells torch, Triton, vLLM and anygemm that a newer GPU is SM80.

Triton then compiles for SM80, and only its assembler knows better. Native kernels still run the real card's code.
"""

import os
import sys

import torch
from triton.backends.nvidia.compiler import CUDABackend

from anygemm.engines.imports import after_import

os.environ["ANYGEMM_ARCH"] = "80"
assemble = CUDABackend.make_cubin


def assemble_for_the_card(backend, ptx, metadata, options, capability):
    if torch.cuda.is_initialized() and "hash" in metadata:  # anygemm's have none, and it loads their PTX.
        card = torch.cuda.get_device_properties()
        capability = 10 * card.major + card.minor
    return assemble(backend, ptx, metadata, options, capability)


def tell_vllm():
    cuda = sys.modules["vllm.platforms.cuda"]
    for platform in (cuda.NvmlCudaPlatform, cuda.NonNvmlCudaPlatform):
        platform.get_device_capability = classmethod(lambda *_, **__: cuda.DeviceCapability(8, 0))


torch.cuda.get_device_capability = lambda *_, **__: (8, 0)
CUDABackend.make_cubin = assemble_for_the_card
after_import("vllm.platforms.cuda", tell_vllm)
