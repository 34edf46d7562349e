"""Two calls share a file of the cache exactly when their `compiler.variant`, the keys of `kernels_of`, are equal."""

import functools
import random

import pytest
import torch

import anygemm
import configs
from anygemm import compat
from anygemm.core.device import TARGETS
from anygemm.formats.records import BLOCK_FP8, MXFP4
from anygemm.models.layers import Linear, Weight
from anygemm.models.planning import kernels_of
from anygemm.models.sample_calls import bf16, mxfp4, nvfp4
from anygemm.models.storage import MXFP4 as STORED_MXFP4
from anygemm.models.storage import NVFP4, Storage
from anygemm.models.warmup import serving_calls
from batches import batch_calls
from planning import empty, pair


def warmed(model, device):
    calls = (call for layer in model.layers for call in serving_calls(layer, model.dtype, device))
    return kernels_of(calls, device)


@pytest.mark.parametrize(
    ("config", "tp", "ep", "target", "deterministic"),
    [
        (configs.V32, 8, 8, "sm90", False),
        (configs.V4_FLASH, 4, 1, "sm89", True),
        (configs.GLM_45, 8, 1, "sm80", False),
    ],
)
def test_serving_needs_no_other_kernel(tmp_path, config, tp, ep, target, deterministic):
    model, device, draws = configs.describe(tmp_path, config, tp, ep), TARGETS[target], random.Random(0)
    batches = [1, 2, 3, 4, 7, 16, 17, 8192, 100_001, *(int(2 ** draws.uniform(2, 15)) for _ in range(40))]
    with anygemm.override(deterministic=deterministic):
        ready = warmed(model, device)
        for rows in batches:
            calls = (call for layer in model.layers for call in batch_calls(layer, rows, draws))
            with anygemm.override(num_sms=draws.choice([0, device.sms - 20])):
                needed = kernels_of(calls, device)
            assert needed
            assert [(call.name, call.summary) for key, (call, _) in needed.items() if key not in ready] == [], rows


def test_experts_that_are_split_inside_a_block_plan_for_blackwell(tmp_path):
    model, device = configs.describe(tmp_path, configs.QWEN3_30B, 8), TARGETS["sm100"]
    needed = kernels_of(batch_calls(model.layers[-1], 300, random.Random(0)), device)
    assert needed.keys() <= warmed(model._replace(layers=model.layers[-1:]), device).keys()


@pytest.mark.parametrize("target", ["sm90", "sm80"])
def test_mxfp4_experts_need_no_other_kernel(tmp_path, target):
    model, device = configs.describe(tmp_path, configs.KIMI_K3, 8), TARGETS[target]
    ready = warmed(model._replace(layers=[layer for layer in model.layers if layer.name == "experts"]), device)
    w13, w2 = (
        (empty(896, n, k // 2, dtype=torch.uint8), empty(896, n, k // 32, dtype=torch.uint8))
        for n, k in ((768, 3584), (3584, 384))
    )
    for rows in (1, 37, 900, 5000):
        x, ids = empty(rows, 3584, dtype=model.dtype), empty(rows, 16, dtype=torch.int32)
        layer = functools.partial(anygemm.moe, x, w13, w2, ids, empty(rows, 16), activation=anygemm.SiTU())
        assert kernels_of([layer], device).keys() <= ready.keys()


@pytest.mark.parametrize(("n", "k"), [(1280, 8192), (1024, 4096)])
@pytest.mark.parametrize(("storage", "make", "weight_only"), [(NVFP4, nvfp4, None), (STORED_MXFP4, mxfp4, True)])
def test_a_weight_only_linear_needs_no_other_kernel(storage, make, weight_only, n, k):
    device, weight, counts = TARGETS["sm90"], make(n, k), (*range(1, 130), *range(130, 4400, 61))
    with anygemm.override(weight_only=weight_only):
        ready = kernels_of(serving_calls(Linear("fp4", Weight(n, k, storage)), torch.bfloat16, device), device)
        needed = kernels_of((functools.partial(anygemm.linear, bf16(rows, k), weight) for rows in counts), device)
    assert [call.summary for key, (call, _) in needed.items() if key not in ready] == []


@pytest.mark.parametrize("k", [96, 128, 256])
@pytest.mark.parametrize("stored", [BLOCK_FP8._replace(scale=torch.float8_e8m0fnu), MXFP4], ids=["fp8", "mxfp4"])
def test_a_short_k_is_warmed_in_the_forms_that_are_accepted(stored, k):
    storage, device = Storage("short", stored), TARGETS["sm100"]
    ready = kernels_of(serving_calls(Linear("short", Weight(256, k, storage)), torch.bfloat16, device), device)
    if stored == MXFP4:
        data, exponents = (empty(256, k // values, dtype=torch.uint8) for values in (2, 32))
        weight = data, compat.transform_sf_into_required_layout(exponents, 256, k, (1, 32))
    else:
        data, scales = pair(256, k, (1, 128))
        weight = data, compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    needed = kernels_of([functools.partial(anygemm.linear, pair(40, k, (1, 128)), weight)], device)
    assert needed
    assert needed.keys() <= ready.keys()


def test_blackwell_is_ready_for_scales_that_are_packed_by_row(tmp_path):
    model, device = configs.describe(tmp_path, {"model_type": "qwen3"}), TARGETS["sm100"]
    ready = warmed(model._replace(layers=model.layers[1:2]), device)
    for rows in (1, 40, 3000):
        x, weight = ((pair(n, 4096, (1, 128))[0], empty(n, 8, dtype=torch.int32)) for n in (rows, 4096))
        assert kernels_of([functools.partial(anygemm.linear, x, weight)], device).keys() <= ready.keys()
