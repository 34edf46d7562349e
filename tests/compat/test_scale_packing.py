"""Packing keeps only exponents, so any other scale is an error on the CPU, and NaN where values cannot be read."""

import math

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.compat import scale_layouts, ue8m0
from calls import DEVICE, integers
from fp4 import UE8M0, fp4_values, random_fp4
from oracle import assert_plain_product, exact_values, random_pair, same_bits

pack_columns = compat.get_mn_major_tma_aligned_packed_ue8m0_tensor
pack_groups = compat.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor
transform = compat.transform_sf_into_required_layout


def pack_for_mega_moe(scales):
    data = torch.zeros(256, 128, dtype=torch.int8, device=scales.device)
    return compat.transform_weights_for_mega_moe((data, scales), (data, scales))[1][1]


# Each takes [256, 8] scales, and leaves the first row first.
PACKERS = {
    "words": compat.pack_ue8m0_to_int,
    "columns": pack_columns,
    "K-grouped": lambda scales: pack_groups(scales.T, scales.new_full((1,), 1024, dtype=torch.int32), [1024]).T,
    "Blackwell": lambda scales: transform(scales, 256, 256, (1, 32)),
    "Mega MoE": pack_for_mega_moe,
}


@pytest.fixture
def blackwell(monkeypatch):
    monkeypatch.setattr(scale_layouts, "is_blackwell", lambda _device: True)


@pytest.mark.usefixtures("blackwell")
@pytest.mark.parametrize("packer", PACKERS)
@pytest.mark.parametrize("value", [0.75, -2.0, 1e-40])
def test_the_cpu_refuses_other_numbers(packer, value):
    scales = torch.ones(256, 8)
    scales[9, 5] = value
    with pytest.raises(anygemm.ArgumentError, match=r"to hold powers of two, .* use_ue8m0=True"):
        PACKERS[packer](scales)


@pytest.mark.usefixtures("blackwell")
@pytest.mark.parametrize("packer", PACKERS)
def test_compiled_code_packs_them_as_nan(packer):
    scales = torch.ones(256, 8, device=DEVICE)
    scales[0, 1], scales[0, 6] = 0.75, -2.0
    torch.compiler.reset()
    words = torch.compile(PACKERS[packer], backend="aot_eager", fullgraph=True)(scales)
    exponents = words.contiguous().view(torch.uint8)
    assert exponents[0].tolist() == [127, 255, 127, 127, 127, 127, 255, 127]
    assert (exponents[1:] == 127).all()


def test_every_exponent_and_zero_can_be_packed():
    exponents = torch.arange(256, dtype=torch.uint8)
    scales = torch.cat([exponents.view(UE8M0).float(), torch.tensor([0.0, -0.0, math.inf, -math.nan])])
    assert compat.pack_ue8m0_to_int(scales.to(DEVICE)).view(torch.uint8).tolist() == [*range(256), 0, 0, 255, 255]


@pytest.mark.parametrize("is_fp4", [False, True])
def test_such_a_nan_spoils_its_own_results_and_no_others(device, is_fp4):
    pack = pack_columns if device.type == "cuda" else ue8m0.pack_exponents  # The CPU would refuse them.
    x = random_pair((5, 384), (1, 128), device, power_of_two=True)
    weight = random_fp4((40, 384), device) if is_fp4 else random_pair((40, 384), (1, 32), device, 1, power_of_two=True)
    tokens, weights = exact_values(x, (1, 128)), fp4_values(weight) if is_fp4 else exact_values(weight, (1, 32))
    x[1][0, 2], weight[1][39, 5] = 0.75, 0.75
    out = anygemm.linear((x[0], pack(x[1])), (weight[0], pack(weight[1])))
    assert out[0].isnan().all()
    assert out[:, 39].isnan().all()
    assert_plain_product(out[1:, :39], tokens[1:], weights[:39])


def test_padding_may_hold_anything_and_reaches_no_result(device):
    compat.set_mk_alignment_for_contiguous_layout(16)
    (data, scales), weight = random_pair((40, 384), (1, 128), device, 0, True), random_fp4((2, 8, 384), device)
    tokens, ends = exact_values((data, scales), (1, 128)), torch.tensor([3, 21], dtype=torch.int32, device=device)
    scales[3:16], scales[21:] = 0.75, -1.0
    d = torch.empty(40, 8, device=device)
    compat.m_grouped_fp8_gemm_nt_contiguous((data, pack_columns(scales, ends)), weight, d, ends, use_psum_layout=True)
    for expert, rows in enumerate((slice(0, 3), slice(16, 21))):
        assert_plain_product(d[rows], tokens[rows], fp4_values(weight)[expert])
    scales[20, 0] = 0.75
    with pytest.raises(anygemm.ArgumentError, match="to hold powers of two"):
        pack_columns(scales.cpu(), ends.cpu())


def test_rows_past_the_last_group_along_k_may_hold_anything():
    scales = torch.tensor([[1.0], [2.0], [0.75]], device=DEVICE)
    assert pack_groups(scales, integers([256])).tolist() == [[0x807F]]


@pytest.mark.usefixtures("blackwell")
@pytest.mark.parametrize("k", [256, 512])
def test_blackwell_gets_mxfp4_in_four_and_a_quarter_bits(device, k):
    data, scales = random_fp4((2, 8, k), device)
    words = transform(scales, 8, k, (1, 32), 2)
    assert (words.dtype, words.stride(1)) == (torch.int32, 1)
    assert 8 * (data.nbytes + words.untyped_storage().nbytes()) / (2 * 8 * k) == 4.25
    assert torch.equal(anygemm.dequantize((data, words)), fp4_values((data, scales)).float())
    assert same_bits(transform(scales, 8, k, (1, 32), 2, disable_ue8m0_cast=True), scales)


@pytest.mark.usefixtures("blackwell")
@pytest.mark.parametrize("dtype", [torch.float32, UE8M0])
@pytest.mark.parametrize("k", [32, 96, 128])
def test_fine_blocks_never_become_a_single_word(device, dtype, k):
    data, scales = random_pair((8, k), (1, 32), device, power_of_two=True)
    laid_out = transform(scales.to(dtype), 8, k, (1, 32))
    assert laid_out.dtype == dtype
    assert torch.equal(anygemm.dequantize((data, laid_out)), anygemm.dequantize((data, scales)))


def test_another_threads_compilation_changes_no_eager_call(monkeypatch):
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)
    with pytest.raises(anygemm.ArgumentError, match="to hold powers of two"):
        compat.pack_ue8m0_to_int(torch.full((2, 4), 0.75))
    exponents = torch.arange(120, 132, dtype=torch.uint8).view(3, 4)
    assert transform(exponents, 3, 128, (1, 32)).data_ptr() == exponents.data_ptr()
    assert torch.equal(compat.get_mn_major_tma_aligned_tensor(exponents.view(UE8M0)).view(torch.uint8), exponents)


@pytest.mark.gpu
@pytest.mark.usefixtures("blackwell")
@pytest.mark.parametrize("packer", [name for name in PACKERS if name != "Mega MoE"])
def test_a_gpu_packs_them_as_nan_without_the_host(packer):
    scales, graph = torch.ones(256, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        words = PACKERS[packer](scales)
    scales[0, 1] = 0.75
    graph.replay()
    assert words.contiguous().view(torch.uint8)[0].tolist() == [127, 255, *[127] * 6]
