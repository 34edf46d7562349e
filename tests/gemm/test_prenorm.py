import pytest
import torch

import anygemm
import oracle
import planning
from anygemm import compat
from anygemm.compat.testing import calc_diff
from anygemm.core import settings
from anygemm.core.device import TARGETS, Device
from anygemm.gemm.prenorm.backends.portable.tiling import PrenormTile
from anygemm.runtime import compiler


def operands(m, n, k, device):
    generator = torch.Generator(device).manual_seed(m + n + k)
    a, b = (torch.randn(rows, k, generator=generator, device=device) for rows in (m, n))
    return a.bfloat16(), b


def run(a, b, splits=None, d_strides=None, sum_strides=None):
    slices = () if splits is None else (splits,)
    d = oracle.Guarded((*slices, len(a), len(b)), torch.float32, a.device, d_strides)
    sqr_sum = oracle.Guarded((*slices, len(a)), torch.float32, a.device, sum_strides)
    assert compat.tf32_hc_prenorm_gemm(a, b, d.tensor, sqr_sum.tensor, splits) is None
    d.check()
    sqr_sum.check()
    return [out.tensor if splits is None else out.tensor.double().sum(0) for out in (d, sqr_sum)]


def assert_right(a, b, d, sqr_sum):
    """TF32's rounding of b alone has a standard deviation of 2e-4 of the spread."""
    a, b = a.double(), b.double()
    oracle.assert_within(d, a @ b.T, 2e-4 * (a.square() @ b.square().T).sqrt())
    oracle.assert_within(sqr_sum, a.square().sum(1), 1e-5 * a.square().sum(1))


@pytest.mark.parametrize(
    ("m", "n", "k", "splits"),
    [
        (1, 24, 1024, None),
        (13, 24, 1024, 1),
        (137, 24, 640, 3),
        (70, 8, 208, 7),  # More slices than steps.
        (5, 70, 144, 2),
        (17, 3, 75, 2),
        (2, 1, 1, None),
        (0, 24, 64, 2),
        (3, 0, 64, 2),
        (3, 24, 0, 2),
    ],
)
def test_any_shape_writes_every_slice(device, m, n, k, splits):
    a, b = operands(m, n, k, device)
    assert_right(a, b, *run(a, b, splits))


def test_a_long_product_is_far_closer_to_float64_than_one_in_tf32(device):
    a, b = operands(13, 24, 28672, device)
    tf32 = ((b.view(torch.int32) + (1 << 12)) & -(1 << 13)).view(torch.float32)
    exact, rounded = (a.double() @ weights.double().T for weights in (b, tf32))
    assert calc_diff(rounded, exact) > 1e-8
    for splits in (None, 16):
        assert calc_diff(run(a, b, splits)[0], exact) < 1e-10


@pytest.mark.parametrize("rows", [16, 64, 128])
def test_every_tile(device, rows):
    a, b = operands(150, 24, 400, device)
    with settings.scoped(tiling=PrenormTile(rows, 64, 4 if rows == 16 else 8, stages=3)):
        assert_right(a, b, *run(a, b, 2))


@pytest.mark.parametrize("layout", ["columns", "padded rows", "shifted", "stepped"])
def test_any_strides(device, layout):
    a, b = operands(19, 24, 80, device)
    results = run(oracle.restride(a, layout), oracle.restride(b, layout), 2, (1, 2, 41), (3, 7))
    assert_right(a, b, *results)


def test_weights_keep_more_bits_than_tf32(device):
    _, b = operands(1, 24, 64, device)
    d, sqr_sum = run(torch.eye(64, dtype=torch.bfloat16, device=device), b)
    oracle.assert_within(d, b.T.double(), b.T.double().abs() * 2**-14)
    assert (sqr_sum == 1).all()


def test_a_row_of_nan_stays_in_its_row(device):
    a, b = operands(9, 24, 128, device)
    a[4] = torch.nan
    d, sqr_sum = run(a, b)
    live = [0, 1, 2, 3, 5, 6, 7, 8]
    assert_right(a[live], b, d[live], sqr_sum[live])


def test_few_rows_fill_the_gpu_with_one_slice(device):
    a, b = operands(3, 24, 2048, device)
    target = None if device.type == "cuda" else Device("cpu", "CPU", sms=8)
    with settings.scoped(target=target):
        assert_right(a, b, *run(a, b))
    assert plan(3, None).steps[0].grid >= 32


def test_one_sm_does_all_the_tiles(device):
    a, b = operands(40, 24, 256, device)
    with anygemm.override(num_sms=1):
        assert_right(a, b, *run(a, b, 2))


def test_a_deterministic_row_does_not_depend_on_its_batch(device):
    a, b = operands(70, 24, 2048, device)
    with anygemm.override(deterministic=True):
        for alone, together in zip(run(a[69:], b), run(a, b), strict=True):
            assert oracle.same_bits(alone, together[69:])


def plan(m, splits, target="sm90"):
    slices = () if splits is None else (splits,)
    tensors = planning.empty(m, 16384, dtype=torch.bfloat16), planning.empty(24, 16384)
    outputs = planning.empty(*slices, m, 24), planning.empty(*slices, m)
    return planning.plan(compat.tf32_hc_prenorm_gemm, *tensors, *outputs, splits, target=target)


def test_a_weight_needs_three_kernels_and_none_warns():
    plans = [plan(m, max(min(132 // -(-m // 64), 64), 1)) for m in range(2, 20000, 97)]
    assert len({compiler.variant(each.steps[0], TARGETS["sm90"]) for each in plans}) == 3
    assert not any(each.slow_paths for each in plans)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"a": torch.ones(4, 64)}, "a to have dtype torch.bfloat16"),
        ({"a": torch.ones(1, 4, 64, dtype=torch.bfloat16)}, r"a to have shape \[M, K\]"),
        ({"b": torch.ones(8, 64, dtype=torch.bfloat16)}, "b to have dtype torch.float32"),
        ({"b": torch.ones(8, 32)}, r"b to have shape \[N, 64\]"),
        ({"num_splits": 1}, r"d, as num_splits is 1, to have shape \[1, 4, 8\]"),
        ({"num_splits": 0}, "num_splits to be an integer of 1 or more"),
        ({"num_splits": 1.5}, "num_splits to be an integer"),
        ({"sqr_sum": torch.ones(4, 1)}, r"sqr_sum, as num_splits is None, to have shape \[4\]"),
        ({"sqr_sum": torch.ones(1).expand(4)}, "its own memory for each element"),
    ],
)
def test_a_bad_call_writes_nothing(changes, message):
    a, b = operands(4, 8, 64, "cpu")
    d = torch.zeros(4, 8)
    with pytest.raises(anygemm.ArgumentError, match=message):
        compat.tf32_hc_prenorm_gemm(**{"a": a, "b": b, "d": d, "sqr_sum": torch.zeros(4), **changes})
    assert not d.any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("m", "k", "splits"), [(1, 16384, 64), (13, 28672, None), (137, 28672, 44), (4096, 16384, 2), (9000, 28672, None)]
)
def test_a_models_shapes_meet_deepgemms_bar(device, m, k, splits):
    a, b = operands(m, 24, k, device)
    d, sqr_sum = run(a, b, splits)
    assert compat.testing.calc_diff(d, a.double() @ b.double().T) < 1e-8
    assert compat.testing.calc_diff(sqr_sum, a.double().square().sum(1)) < 1e-8


@pytest.mark.gpu
def test_a_graph_is_right_on_new_contents(device):
    a, b = operands(5, 24, 2048, device)
    outputs = torch.empty(5, 24, device=device), torch.empty(5, device=device)
    compat.tf32_hc_prenorm_gemm(a, b, *outputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        compat.tf32_hc_prenorm_gemm(a, b, *outputs)
    a.normal_()
    graph.replay()
    assert_right(a, b, *outputs)
