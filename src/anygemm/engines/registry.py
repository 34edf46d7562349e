"""The engines that anygemm knows."""

from anygemm.engines import sglang, transformers, vllm

ENGINES = (vllm.VLLM, vllm.APHRODITE, sglang.SGLANG, transformers.TRANSFORMERS)
