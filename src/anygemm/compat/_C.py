"""The few functions that engines take from DeepGEMM's native extension."""  # noqa: N999

from anygemm.compat.mega.buffers import (
    get_block_m_for_mega_moe,
    get_symm_buffer_size_for_mega_moe,
    get_token_alignment_for_mega_moe,
)
from anygemm.compat.mega.nvfp4 import get_symm_buffer_size_for_nvfp4_mega_moe

__all__ = [
    "get_block_m_for_mega_moe",
    "get_symm_buffer_size_for_mega_moe",
    "get_symm_buffer_size_for_nvfp4_mega_moe",
    "get_token_alignment_for_mega_moe",
]
