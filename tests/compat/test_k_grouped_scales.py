import pytest
import torch

import anygemm
import oracle
from anygemm import compat
from calls import DEVICE, floats, integers

pack = compat.get_k_grouped_mn_major_tma_aligned_packed_ue8m0_tensor


def powers(rows):
    return compat.ceil_to_ue8m0(floats(rows, 6))


def packed_apart(sf, counts):
    return torch.cat([compat.pack_ue8m0_to_int(part.T).T for part in sf.split(counts)])


@pytest.mark.parametrize(("gran_k", "counts"), [(128, [5, 0, 1, 4]), (32, [20, 0, 4, 16])])
def test_each_group_starts_a_word(gran_k, counts):
    sizes, sf = [640, 0, 128, 512], powers(sum(counts))
    words = pack(sf, integers(sizes), sizes, gran_k, 128)
    assert words.is_contiguous()
    assert torch.equal(words, packed_apart(sf, counts))
    assert torch.equal(words, pack(sf, integers(sizes), ks=sizes, gran_k=gran_k))


@pytest.mark.parametrize(("is_padded", "counts"), [(False, [5, 0, 1, 9]), (True, [8, 0, 4, 12])])
@pytest.mark.parametrize("ks_cpu", [None, [], [256, 0, 128, 384]])
def test_sizes_come_from_the_ends_on_the_device(is_padded, counts, ks_cpu):
    sf = powers(sum(counts))
    words = pack(sf, integers([130, 256, 257, 644]), ks_cpu, 32, None, True, is_padded)
    expected = packed_apart(sf, counts)
    assert torch.equal(words[: len(expected)], expected)
    assert not words[len(expected) :].any()


def test_a_wild_layout_stays_in_bounds():
    sf = powers(3)
    words = pack(sf, integers([-5, 2**31 - 1, 7]), None, 128, 128, True)
    assert torch.equal(words[0], packed_apart(sf, [3])[0])
    assert not words[1:].any()
    assert pack(powers(0), integers([0]), [0]).shape == (0, 6)


def test_the_gemm_reads_the_packed_scales_as_it_does_the_others(device):
    sizes = [640, 128, 256]
    a, b = (oracle.random_pair((1024, n), (128, 1), device, seed=n, power_of_two=True) for n in (32, 48))
    layout = torch.tensor(sizes, dtype=torch.int32, device=device)
    d = torch.empty(3, 32, 48, device=device)
    compat.k_grouped_fp8_gemm_tn_contiguous(*((data, pack(sf, layout, sizes)) for data, sf in (a, b)), d, sizes, layout)
    for group, (first, end) in enumerate([(0, 5), (5, 6), (6, 8)]):
        parts = [(data[128 * first : 128 * end].T, sf[first:end].T) for data, sf in (a, b)]
        oracle.assert_product(d[group], *parts, (1, 128), (1, 128))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ks_cpu": [128, 128]}, "sf to have 2 rows"),
        ({"ks_cpu": [384]}, "list of 2 sizes"),
        ({"ks": [128, 256]}, "ks to be None"),
        ({"gran_k": 48}, "gran_k"),
        ({"grouped_layout": torch.ones(2, 1, dtype=torch.int32, device=DEVICE)}, "grouped_layout to be a vector"),
    ],
)
def test_refusals(changes, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        pack(**{"sf": powers(3), "grouped_layout": integers([128, 256]), "ks_cpu": [128, 256], **changes})
