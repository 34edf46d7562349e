"""Import one engine's DeepGEMM wrapper, print whose `deep_gemm` it took and, if ours, call through it on the CPU.

The engine is told that it runs on Hopper. None of its modules is replaced, except that `working` stands a mock in
for the native part of its bundled DeepGEMM, which cannot load without a GPU build of torch.
"""

import importlib
import json
import sys
from functools import partial
from unittest import mock

import torch

from indexing import assert_paged, assert_prefill, random_paged, random_prefill
from oracle import assert_plain_product, assert_product, random_pair, random_values, restride

CPU = torch.device("cpu")
TOKEN, BLOCK = (1, 128), (128, 128)
N, K = 192, 256
COUNTS = (130, 0, 77)
STARTS = (0, 256, 256)
ROWS = 384


def result(*shape, dtype=torch.bfloat16):
    return torch.full(shape, torch.nan, dtype=dtype)


def check_dense(call):
    (data, scales), b, d = random_pair((33, K), TOKEN, CPU), random_pair((N, K), BLOCK, CPU, 1), result(33, N)
    call((data, restride(scales, "padded columns")), b, d)
    assert_product(d, (data, scales), b, TOKEN, BLOCK)


def check_grouped(call, kind):
    shape = (len(COUNTS), 256) if kind == "counts" else (ROWS,)
    a, b, d = random_pair((*shape, K), TOKEN, CPU), random_pair((len(COUNTS), N, K), BLOCK, CPU, 1), result(*shape, N)
    runs = [slice(start, start + count) for start, count in zip(STARTS, COUNTS, strict=True)]
    per_row = torch.full((ROWS,), -1)
    for expert, run in enumerate(runs):
        per_row[run] = expert
    layout = {"row_experts": per_row.tolist(), "ends": [run.stop for run in runs], "counts": COUNTS}[kind]
    call(a, b, d, torch.tensor(layout, dtype=torch.int32))
    for expert, run in enumerate(runs):
        live = (expert, slice(COUNTS[expert])) if kind == "counts" else run
        assert_product(d[live], [part[live] for part in a], [part[expert] for part in b], TOKEN, BLOCK)


def check_prenorm(call):
    x, weight = random_values((5, 512), CPU), random_values((24, 512), CPU, 1, torch.float32)
    out, squares = result(2, 5, 24, dtype=torch.float32), result(2, 5, dtype=torch.float32)
    call(x, weight, out, squares, 2)
    assert_plain_product(out.sum(0), x, weight)
    torch.testing.assert_close(squares.sum(0), x.float().square().sum(1))


def check_bf16(call):
    a, b, d = random_values((33, K), CPU), random_values((N, K), CPU, 1), result(33, N, dtype=torch.float32)
    call(a, b, d)
    assert_plain_product(d, a, b)


def check_logits(engine, wrapper):
    prefill, paged = random_prefill([(0, 70), (20, 90), (5, 5)], 90, CPU), random_paged([[100, 101], [6, 7]], CPU)
    schedule = wrapper.get_paged_mqa_logits_metadata(paged.lengths, 64, 132)
    assert (schedule.shape, schedule.dtype) == ((133, 2), torch.int32)
    pages = (paged.q, None), paged.cache, paged.weights.flatten(0, -2), paged.lengths, paged.page_table, schedule, 128
    if engine == "vllm":
        assert_prefill(wrapper.fp8_fp4_mqa_logits((prefill.q, None), *prefill[1:], 70), prefill, None, 70)
        assert_paged(wrapper.fp8_fp4_paged_mqa_logits(*pages), paged, None, 128)
    else:
        assert_prefill(wrapper.fp8_fp4_mqa_logits((prefill.q, None), *prefill[1:], True), prefill, -torch.inf)
        assert_paged(wrapper.fp8_fp4_paged_mqa_logits(*pages, False), paged, None, 128)


def check_einsum(wrapper):
    a, b, d = random_pair((2, 9, K), TOKEN, CPU), random_pair((2, N, K), BLOCK, CPU, 1), result(9, 2, N)
    wrapper.fp8_einsum("bhr,hdr->bhd", tuple(part.transpose(0, 1) for part in a), b, d, recipe=(1, 128, 128))
    for head in range(2):
        assert_product(d[:, head], [part[head] for part in a], [part[head] for part in b], TOKEN, BLOCK)


def run_vllm_or_aphrodite(engine):
    platforms = importlib.import_module(f"{engine}.platforms")
    hopper = importlib.import_module(f"{engine}.platforms.interface").DeviceCapability(9, 0)
    answers = {"get_device_capability": hopper, "support_deep_gemm": True, "is_arch_support_pdl": True}
    for name, answer in answers.items():
        setattr(type(platforms.current_platform), name, mock.Mock(return_value=answer))
    wrapper = importlib.import_module(f"{engine}.utils.deep_gemm")
    library, is_enabled = wrapper._import_deep_gemm(), wrapper.is_deep_gemm_supported()
    if library.__name__ == "anygemm.compat":
        check_dense(wrapper.fp8_gemm_nt)
        with wrapper.mk_alignment_scope(wrapper.get_theoretical_mk_alignment_for_contiguous_layout(207, 3)):
            check_grouped(wrapper.m_grouped_fp8_gemm_nt_contiguous, "row_experts")
            check_grouped(partial(wrapper.m_grouped_fp8_gemm_nt_contiguous, use_psum_layout=True), "ends")
        check_grouped(lambda *tensors: wrapper.fp8_m_grouped_gemm_nt_masked(*tensors, 64), "counts")
        check_einsum(wrapper)
        check_prenorm(wrapper.tf32_hc_prenorm_gemm)
        check_logits(engine, wrapper)
        scales = torch.rand(3, 2, 2)
        assert wrapper.transform_sf_into_required_layout(scales, N, K, (1, 128, 128), 3, False).equal(scales)
        assert wrapper.get_mk_alignment_for_contiguous_layout() == [128, 128]
        wrapper.set_num_sms(77)
        assert (wrapper.get_num_sms(), library.get_pdl()) == (77, True)
    return library, is_enabled


def run_sglang():
    utilities = importlib.import_module("sglang.srt.utils")
    with mock.patch.multiple(utilities, is_cuda=lambda: True, get_device_sm=lambda: 90):
        importlib.import_module("sglang.srt.layers.deep_gemm_wrapper.configurer")
    wrapper = importlib.import_module("sglang.srt.layers.deep_gemm_wrapper")
    library = wrapper.entrypoint.deep_gemm
    if library.__name__ == "anygemm.compat":
        _sweep_on_the_cpu(wrapper.compile_utils)
        with mock.patch.object(library, "set_compile_mode", wraps=library.set_compile_mode) as set_mode:
            check_dense(wrapper.gemm_nt_f8f8bf16)
            with wrapper.contiguous_layout_alignment_scope(wrapper.get_contiguous_layout_alignment(207, 3)):
                check_grouped(wrapper.grouped_gemm_nt_f8f8bf16_contig, "row_experts")
            check_grouped(lambda *tensors: wrapper.grouped_gemm_nt_f8f8bf16_masked(*tensors, 64), "counts")
            check_bf16(wrapper.gemm_nt_bf16bf16f32)
        assert [call.args for call in set_mode.call_args_list] == [(1,), (0,)] * 4  # A sweep came before each.
        check_prenorm(wrapper.tf32_hc_prenorm_gemm)
        scales = wrapper.get_mn_major_tma_aligned_tensor(torch.rand(3, 7, 2))
        assert scales.stride() == (16, 1, 8)
        assert wrapper.get_mn_major_tma_aligned_tensor(scales) is scales
        with wrapper.configure_deep_gemm_num_sms(77):
            assert library.get_num_sms() == 77
    return library, wrapper.ENABLE_JIT_DEEPGEMM


def _sweep_on_the_cpu(sweeps):
    """SGLang's warm-up names the GPU."""

    def on_the_cpu(factory, *args, **kwargs):
        return factory(*args, **kwargs | {"device": CPU})

    factories = {name: partial(on_the_cpu, getattr(torch, name)) for name in ("empty", "ones", "zeros")}
    sweeps.torch = mock.MagicMock(**factories, **{k: v for k, v in vars(torch).items() if type(v) is torch.dtype})
    sweeps.get_available_gpu_memory = mock.Mock(return_value=8)
    sweeps._BUILTIN_M_LIST = list(range(1, 513))
    torch.Tensor.cuda = lambda tensor: tensor


if __name__ == "__main__":
    name, bundled = sys.argv[1:]
    if bundled == "working":
        for native in ("_C", "_C.locality_domain"):
            sys.modules[f"{name}.third_party.deep_gemm.{native}"] = mock.MagicMock()
    found, enabled = run_sglang() if name == "sglang" else run_vllm_or_aphrodite(name)
    if bundled == "working":
        importlib.import_module(f"{name}.third_party.deep_gemm")  # So it was not passed over for being broken.
    print(json.dumps({"library": found.__name__, "enabled": bool(enabled)}))
