"""A worker extension for vLLM. It has a folder to itself, as that goes on the engine's path."""

import psutil
import torch

from anygemm.runtime import driver_launch, operation


class Gauges:
    def read_gauges(self):
        """With one rank, the worker is the engine's process, and the HTTP server is its parent."""
        engine = psutil.Process()
        return {
            "engine RSS": engine.memory_info().rss,
            "HTTP server RSS": engine.parent().memory_info().rss,
            "GPU allocated": torch.cuda.memory_allocated(),
            "GPU reserved": torch.cuda.memory_reserved(),
            "programs": len(operation._programs),
            "kernels": [loaded.binary.name for loaded in driver_launch._loaded.values()],
        }
