"""No call reads device data on the host, so all can be captured in a CUDA graph."""

import pytest
import torch

import oracle
from anygemm import compat


def plain_torch_utilities(x):
    data, scales = compat.per_custom_dims_cast_to_fp8(x, (0,), use_ue8m0=True)
    powers = compat.ceil_to_ue8m0(x[:, :4])
    return [
        data,
        scales,
        compat.unpack_ue8m0_from_int(compat.pack_ue8m0_to_int(powers)),
        compat.get_mn_major_tma_aligned_packed_ue8m0_tensor(powers[:1]),
        compat.transform_sf_into_required_layout(powers, len(x), 512, (1, 128)),
    ]


def test_utilities_run_on_tensors_that_have_no_values():
    results = plain_torch_utilities(torch.empty(5, 256, device="meta"))
    assert [result.shape for result in results] == [(5, 256), (5,), (5, 4), (1, 1), (5, 4)]


@pytest.mark.gpu
def test_a_graph_is_right_on_new_contents(device):
    def run(x):
        a = compat.per_token_cast_to_fp8(x, use_ue8m0=True, use_packed_ue8m0=True)
        b = compat.per_block_cast_to_fp8(x, use_ue8m0=False)
        d = torch.ones(len(x), len(x), device=device)
        compat.fp8_gemm_nt(a, b, d, d)
        return [d, compat.cast_back_from_fp8(*a, use_packed_ue8m0=True), *plain_torch_utilities(x)]

    x = torch.randn(40, 256, device=device)
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run(x)
    x.normal_(std=5)
    graph.replay()
    for result, expected in zip(replayed, run(x), strict=True):
        assert oracle.same_bits(result, expected)
