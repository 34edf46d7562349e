"""`k_grouped_linear`, on every back end."""

import pytest
import torch

import anygemm
from depths import Runs, assert_products_of_runs, pair_in_runs
from oracle import Guarded, assert_product, random_pair, random_values, same_bits

KINDS = ("ends", "sizes")


def run(device, kind, runs, m, n, blocks=((1, 128), (1, 128)), dtype=torch.float32, strides=None, accumulate=False):
    (x, a), (weight, b) = pair_in_runs(runs, m, blocks[0], device, 1), pair_in_runs(runs, n, blocks[1], device, 2)
    out = Guarded((len(runs.sizes), m, n), dtype, device, strides)
    addend = out.tensor.copy_(random_values(out.tensor.shape, device, 3, dtype)).clone() if accumulate else None
    options = {kind: runs.layout(kind, device), "alignment": runs.alignment, "accumulate": accumulate}
    assert anygemm.k_grouped_linear(x, weight, **options, out=out.tensor) is out.tensor
    out.check()
    assert_products_of_runs(out.tensor, runs, a, b, addend)
    return out.tensor


@pytest.mark.parametrize(("kind", "accumulate"), [("ends", False), ("sizes", True)])
def test_ragged_and_empty_groups(device, kind, accumulate):
    run(device, kind, Runs([0, 300, 1, 0, 128, 77, 0]), 72, 40, accumulate=accumulate)


@pytest.mark.parametrize(
    ("alignment", "blocks", "dtype", "strides"),
    [
        (32, ((1, 128), (128, 128)), torch.bfloat16, None),  # Groups share scale blocks.
        (256, ((1, 32), (64, 64)), torch.float16, (2000, 1, 21)),
        (16, ((1, 128), (1, 128)), torch.float32, None),
        (1, ((1, 128), (1, 128)), torch.float32, None),
        (128, ((1, 8), (1, 128)), torch.float32, None),
    ],
)
def test_other_alignments_blocks_and_results(device, alignment, blocks, dtype, strides):
    run(device, "ends", Runs([70, 0, 139, 5], alignment), 19, 30, blocks, dtype, strides)


@pytest.mark.parametrize("kind", KINDS)
def test_many_groups_on_few_sms(device, kind):
    sizes = [
        (group in (0, 31, 32, 127, 128, 130)) * (group % 50 + 3) for group in range(131 if kind == "sizes" else 34)
    ]
    with anygemm.override(num_sms=3):
        run(device, kind, Runs(sizes, 32), 8, 16, accumulate=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "accumulate"), [("ends", True), ("sizes", False)])
@pytest.mark.parametrize(
    ("sizes", "m", "n"),
    [([1000, 0, 2048, 129, 640], 1500, 2056), ([group * 37 % 400 * (group % 3) for group in range(70)], 264, 392)],
)
def test_several_waves(device, kind, accumulate, sizes, m, n):
    results = [run(device, kind, Runs(sizes), m, n, accumulate=accumulate) for _ in range(2)]
    assert same_bits(*results)


@pytest.mark.parametrize("kind", KINDS)
def test_garbage_in_the_layout_stays_inside_the_buffers(device, kind):
    x, weight = random_pair((16, 256), (1, 128), device), random_pair((24, 256), (1, 128), device, 1)
    for entries in ([2**31 - 1, -(2**31), 5, 10**6], [-7, 200, 2**31 - 1, 3]):
        out, layout = Guarded((4, 16, 24), torch.float32, device), torch.tensor(entries, dtype=torch.int32)
        anygemm.k_grouped_linear(x, weight, **{kind: layout.to(device).repeat_interleave(2)[::2]}, out=out.tensor)
        out.check()
        assert out.tensor.isfinite().all()


def test_a_group_that_starts_past_a_ragged_end_is_empty(device):
    x, weight = random_pair((16, 48), (1, 128), device), random_pair((24, 48), (1, 128), device, 1)
    sizes = torch.tensor([48, 15], dtype=torch.int32, device=device)
    whole, rest = anygemm.k_grouped_linear(x, weight, sizes=sizes, alignment=32)
    assert_product(whole, x, weight, (1, 128), (1, 128))
    assert (rest == 0).all()


@pytest.mark.parametrize(("groups", "m", "k"), [(0, 8, 128), (2, 0, 128), (2, 8, 0)])
def test_empty_axes(device, groups, m, k):
    x, weight = random_pair((m, k), (1, 128), device), random_pair((16, k), (1, 128), device)
    out = anygemm.k_grouped_linear(x, weight, sizes=torch.zeros(groups, dtype=torch.int32, device=device))
    assert same_bits(out, torch.zeros(groups, m, 16, device=device))


_LAYOUT = torch.tensor([128, 256], dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ends": None}, "exactly one of ends and sizes to be given, got none"),
        ({"sizes": _LAYOUT}, "exactly one of ends and sizes to be given, got both"),
        ({"ends": _LAYOUT.long()}, "ends to have dtype torch.int32"),
        ({"ends": _LAYOUT[None]}, "ends to have 1 dimension"),
        ({"x": random_pair((4, 128), (1, 128), "cpu")}, "x to have 256 columns"),
        ({"weight": random_pair((1, 8, 256), (1, 128), "cpu")}, "weight to have 2 dimensions"),
        ({"alignment": 0}, "alignment"),
        ({"out": torch.empty(3, 4, 8)}, r"out to have shape \[2, 4, 8\]"),
        ({"accumulate": True}, "out to be given"),
    ],
)
def test_refusals(change, message):
    x, weight = random_pair((4, 256), (1, 128), "cpu"), random_pair((8, 256), (1, 128), "cpu")
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.k_grouped_linear(**{"x": x, "weight": weight, "ends": _LAYOUT, **change})


@pytest.mark.gpu
@pytest.mark.parametrize("pdl", [False, True])
def test_a_graph_follows_new_sizes(device, pdl):
    if anygemm.explain(anygemm.quantize, torch.ones(1, device=device)).backend == "reference":
        pytest.skip("the reference back end reads the layout on the host")
    whole, graph = Runs([256, 256, 256]), torch.cuda.CUDAGraph()
    (x, a), (weight, b) = (pair_in_runs(whole, rows, (1, 128), device, rows) for rows in (136, 264))
    sizes = whole.layout("sizes", device)
    with anygemm.override(pdl=pdl), torch.cuda.graph(graph):
        out = anygemm.k_grouped_linear(x, weight, sizes=sizes)
    for runs in (Runs([0, 700, 0]), Runs([1, 130, 300])):
        sizes.copy_(runs.layout("sizes", device))
        graph.replay()
        assert_products_of_runs(out, runs, a, b)
