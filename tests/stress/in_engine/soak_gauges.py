"""A worker extension for vLLM. It has a folder to itself, as that goes on the engine's path.

The engine takes some memory once, but only when a batch first needs it. The gauges tell that from a leak, without
warming up any of anygemm's code.
"""

import ctypes

import psutil
import torch
import triton

from anygemm.runtime import driver_launch, operation

ALL_BUT_NEW_SEGMENTS = ["alloc", "free_requested", "free_completed", "segment_free", "oom", "snapshot"]
engine_kernels = []  # Ours bypass Triton's loader.


class Mallinfo2(ctypes.Structure):
    NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = tuple((name, ctypes.c_size_t) for name in NAMES.split())


mallinfo2 = ctypes.CFUNCTYPE(Mallinfo2)(("mallinfo2", ctypes.CDLL(None)))


def heap_in_use():
    """A leak that fills the heap's free space does not show in the RSS."""
    heap = mallinfo2()
    return heap.uordblks + heap.hblkhd


@torch.inference_mode()
def load_cublas_kernels(modules, most_tokens):
    """cuBLAS picks among its kernels by the token count, and loads each on first use, for about 120 KiB."""
    weights = (getattr(module, "weight", None) for module in modules)
    matrices = [each for each in weights if torch.is_tensor(each) and each.ndim == 2 and each.dtype == torch.bfloat16]
    for weight in {each.shape: each for each in matrices}.values():
        x = weight.new_zeros(most_tokens, weight.shape[1])
        for tokens in range(most_tokens, 0, -1):
            torch.nn.functional.linear(x[:tokens], weight)
    if mla := next((module for module in modules if hasattr(module, "W_UK_T")), None):
        widths = mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla.kv_lora_rank, mla.v_head_dim
        q, latent, out = (mla.W_UK_T.new_zeros(most_tokens, mla.num_heads, width) for width in widths)
        for tokens in range(most_tokens, 0, -1):
            torch.bmm(q[:tokens, :, : mla.qk_nope_head_dim].transpose(0, 1), mla.W_UK_T)
            mla._v_up_proj(latent[:tokens], out[:tokens])


def reserved_for_flash_attention():
    """Its scratch for split keys grows with the batch, so a rare batch may reserve more than any before it."""
    segments = torch.cuda.memory._snapshot()["device_traces"][torch.cuda.current_device()]
    return sum(
        each["size"] for each in segments if any("vllm_flash_attn" in frame["filename"] for frame in each["frames"])
    )


class Gauges:
    def prepare_gauges(self):
        models = filter(None, (self.get_model(), self.get_draft_model()))
        modules = [module for model in models for module in model.modules()]
        load_cublas_kernels(modules, self.scheduler_config.max_num_batched_tokens)
        triton.knobs.runtime.kernel_load_end_hook.add(lambda module, function, name, *_: engine_kernels.append(name))
        torch.cuda.memory._record_memory_history(context="alloc", stacks="python", skip_actions=ALL_BUT_NEW_SEGMENTS)

    def read_gauges(self):
        """With one rank, the worker is the engine's process, and the HTTP server is its parent."""
        engine = psutil.Process()
        return {
            "engine RSS": engine.memory_info().rss,
            "engine heap": heap_in_use(),
            "HTTP server RSS": engine.parent().memory_info().rss,
            "GPU allocated": torch.cuda.memory_allocated(),
            "GPU reserved": torch.cuda.memory_reserved(),
            "reserved for FlashAttention": reserved_for_flash_attention(),
            "engine's kernels": len(engine_kernels),
            "programs": len(operation._programs),
            "kernels": [loaded.binary.name for loaded in driver_launch._loaded.values()],
        }
