"""Stand in for a GPU, as far as an engine needs one to build, load and trace a model on the CPU."""

import sys

import torch

from anygemm.core.device import TARGETS
from layers import block_maxima
from oracle import FP8
from servers.ranks import ARCH, PACKAGE, engine

CARD = TARGETS[f"sm{ARCH}"]


def pretend(patch):
    platforms = engine("platforms")
    cuda = engine("platforms.cuda").NonNvmlCudaPlatform
    answers = {
        "get_device_capability": engine("platforms.interface").DeviceCapability(*divmod(ARCH, 10)),
        "get_device_name": CARD.name,
        "get_device_total_memory": 80 << 30,
        "num_compute_units": TARGETS["sm90"].sms,  # As `deep_gemm` answers with no GPU.
        "use_custom_op_collectives": False,
    }
    for name, answer in answers.items():
        patch.setattr(cuda, name, classmethod(lambda *_, answer=answer, **__: answer))
    patch.setattr(cuda, "dispatch_key", "CPU")
    patch.setattr(cuda, "device_type", "cpu")
    # The process groups ask this to choose their device.
    patch.setattr(cuda, "is_cuda_alike", lambda _: "parallel_state" not in sys._getframe(1).f_code.co_filename)
    patch.setattr(platforms, "_current_platform", cuda())
    patch.setenv(f"{PACKAGE.upper()}_DISABLE_SHARED_EXPERTS_STREAM", "1")
    patch.setattr(torch.cuda, "get_device_capability", lambda *_: divmod(ARCH, 10))
    patch.setattr(torch.accelerator, "empty_cache", lambda: None)
    patch.setattr(torch.accelerator, "max_memory_allocated", lambda *_: 0)
    patch.setattr(engine("utils.torch_utils"), "current_stream", lambda: None)


def replace_kernels(patch):
    """The engine's own CUDA kernels around the experts, and the loading of ours."""
    from anygemm.engines.vllm import startup, warmup

    def quantise(x, *_, **__):
        largest = block_maxima(x.float()).clamp(min=1e-10)
        return (x * (448 / largest)).to(FP8), largest[:, ::128] / 448

    def repack_for_marlin(*_, size_k, size_n, num_bits, **__):
        return torch.zeros(size_k // 16, size_n * num_bits // 2, dtype=torch.int32)

    patch.setattr(engine("model_executor.layers.fused_moe.utils"), "per_token_group_quant_fp8", quantise)
    patch.setattr(engine("_custom_ops"), "gptq_marlin_repack", repack_for_marlin)
    quantiser = engine("model_executor.layers.quantization.input_quant_fp8").QuantFP8
    patch.setattr(quantiser, "forward_cuda", quantiser.forward_native)
    patch.setattr(startup, "current_gpu", lambda: CARD)
    patch.setattr(warmup, "load", lambda *_: None)
