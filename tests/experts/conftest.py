import pytest
import torch

import anygemm


@pytest.fixture
def kernel_device(device):
    """`device`, on the back ends that never read device data on the host."""
    if anygemm.explain(anygemm.quantize, torch.ones(1, device=device)).backend == "reference":
        pytest.skip("the reference back end runs no kernel")
    return device
