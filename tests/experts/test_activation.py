"""`activate` on all rows and in each layout, on every back end."""

import pytest
import torch

import anygemm
from groups import KINDS, grouped_operands
from layers import ACTIVATIONS, block_maxima, exact_activation
from oracle import FP8, Guarded, assert_within, exact_values, restride, same_bits

UNWRITTEN = 0xFF


def random_gate_up(*shape, device, dtype=torch.bfloat16):
    return (1.5 * torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)).to(dtype)


def assert_activated(pair, gate_up, activation=ACTIVATIONS["silu"], block=128, power_of_two=False):
    """Each scale fits its block, and each value is within half a step of FP8."""
    exact = exact_activation(*gate_up.double().chunk(2, -1), activation)
    scales, fitting = pair[1].double(), block_maxima(exact, block)[..., ::block].clamp(min=1e-30) / 448
    if power_of_two:
        assert (torch.frexp(scales).mantissa == 0.5).all()
        assert_within(scales, 1.5 * fitting, 0.5001 * fitting)
    else:
        assert_within(scales, fitting, 1e-4 * fitting)
    smallest_step = scales.repeat_interleave(block, -1)[..., : exact.shape[-1]] / 512
    assert_within(exact_values(pair, (1, block)), exact, torch.maximum(exact.abs() / 16, smallest_step / 2) * 1.002)


def run(gate_up, **layout):
    """Write into NaN, between guard bands."""
    *leading, columns = gate_up.shape
    memory = torch.full((leading[0] + 2, *leading[1:], columns // 2 + 16), UNWRITTEN, dtype=torch.uint8)
    memory = memory.to(gate_up.device)
    scales = Guarded((*leading, -(-columns // 256)), torch.float32, gate_up.device)
    codes = memory[1:-1, ..., :-16]
    anygemm.activate(gate_up, **layout, out=(codes.view(FP8), scales.tensor))
    scales.check()
    written = codes.clone()
    codes.fill_(UNWRITTEN)
    assert (memory == UNWRITTEN).all(), "memory outside the output was written"
    return written, scales.tensor


def check_layout(device, kind, counts, columns, alignment, spare):
    case = grouped_operands(kind, counts, 1, 1, device, alignment=alignment, spare=spare)
    is_live = ~case.x[1][..., 0].isnan()
    gate_up = random_gate_up(*is_live.shape, 2 * columns, device=device)
    codes, scales = run(gate_up, **case.options)
    assert_activated((codes[is_live].view(FP8), scales[is_live]), gate_up[is_live])
    assert (codes[~is_live] == UNWRITTEN).all()
    assert scales[~is_live].isnan().all()


@pytest.mark.filterwarnings("ignore:overflow encountered in exp2")
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_each_activation(device, activation):
    gate_up = random_gate_up(19, 2 * 272, device=device)
    gate_up[0], gate_up[1, :3], gate_up[2] = 0, torch.tensor([-200, 200, 1e-3]), gate_up[2] / 100
    pair = anygemm.activate(gate_up, activation=activation)
    assert_activated(pair, gate_up, activation)
    assert pair.scales.stride() == (1, 20)


@pytest.mark.parametrize(
    ("dtype", "columns", "block", "power_of_two"),
    [(torch.float16, 200, 32, True), (torch.float32, 1, 128, False), (torch.bfloat16, 3072, 128, False)],
)
def test_other_types_widths_and_blocks(device, dtype, columns, block, power_of_two):
    gate_up = random_gate_up(2, 3, 2 * columns, device=device, dtype=dtype)
    pair = anygemm.activate(gate_up, block=block, power_of_two=power_of_two)
    assert_activated(pair, gate_up, block=block, power_of_two=power_of_two)


def test_any_strides(device):
    gate_up = restride(random_gate_up(12, 192, device=device), "stepped").unflatten(0, (4, 3)).transpose(0, 1)
    codes, scales = run(gate_up)
    assert_activated((codes.view(FP8), scales), gate_up)


def test_nan_stays_in_its_block(device):
    gate_up = random_gate_up(2, 512, device=device)
    gate_up[0, 3] = gate_up[1, 500] = torch.nan
    scales = anygemm.activate(gate_up, activation=ACTIVATIONS["clamp"]).scales
    assert scales.isnan().tolist() == [[True, False], [False, True]]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("alignment", "num_sms"), [(128, 0), (3, 1)])
def test_dead_rows_stay_unwritten(device, kind, alignment, num_sms):
    with anygemm.override(num_sms=num_sms):
        check_layout(device, kind, [33, 0, 1, 16, 0, 5], 272, alignment, spare=21)


@pytest.mark.parametrize("kind", KINDS)
def test_more_than_a_thousand_experts_mostly_empty(device, kind):
    check_layout(device, kind, [3 * (g in (0, 255, 256, 1024, 1099)) for g in range(1100)], 16, 2, spare=1)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_more_tiles_than_blocks(device, kind):
    check_layout(device, kind, [37 * g % 90 for g in range(300)], 2048, 128, spare=7)


@pytest.mark.parametrize("kind", KINDS)
def test_garbage_in_the_layout_stays_inside_the_buffers(device, kind):
    garbage = torch.tensor([-7, 2**31 - 1, -(2**31), 10**6], dtype=torch.int32, device=device).repeat_interleave(5)
    gate_up = random_gate_up(*((4, 5) if kind == "counts" else (20,)), 32, device=device)
    codes, scales = run(gate_up, **{kind: garbage if kind == "row_experts" else garbage[::5]}, alignment=5)
    written = ~scales[..., 0].isnan()
    assert_activated((codes[written].view(FP8), scales[written]), gate_up[written])


def test_masked_scales_are_column_major_in_each_matrix(device):
    gate_up = random_gate_up(2, 8, 768, device=device)
    pair = anygemm.activate(gate_up, counts=torch.tensor([8, 8], dtype=torch.int32, device=device))
    assert pair.scales.stride() == (24, 1, 8)
    assert all(map(same_bits, pair, anygemm.activate(gate_up)))


@pytest.mark.parametrize(("shape", "blocks"), [((0, 64), 1), ((3, 0), 0)])
def test_empty_axes(device, shape, blocks):
    data, scales = anygemm.activate(torch.empty(shape, device=device))
    assert (data.shape, scales.shape) == ((shape[0], shape[1] // 2), (shape[0], blocks))


@pytest.mark.gpu
@pytest.mark.parametrize("with_ends", [False, True])
def test_past_32_bit_offsets(with_ends):
    gate_up = torch.zeros(1_048_704, 4096, dtype=torch.bfloat16, device="cuda")
    gate_up[-300:].normal_()
    ends = torch.tensor([5, len(gate_up)], dtype=torch.int32, device="cuda") if with_ends else None
    assert_activated([part[-300:] for part in anygemm.activate(gate_up, ends=ends)], gate_up[-300:])


LAYOUT, DATA = torch.zeros(4, dtype=torch.int32), torch.empty(4, 16, dtype=FP8)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gate_up": torch.ones(4, 33)}, "as many ups as gates"),
        ({"gate_up": DATA}, "gate_up to have dtype"),
        ({"ends": LAYOUT, "row_experts": LAYOUT}, "at most one of"),
        ({"ends": LAYOUT.long()}, "ends to have dtype torch.int32"),
        ({"row_experts": LAYOUT[:3]}, r"row_experts to have shape \[4\]"),
        ({"counts": LAYOUT}, "gate_up to have 3 dimensions with counts"),
        ({"ends": LAYOUT, "alignment": -1}, "alignment"),
        ({"block": 96}, "block to be a power of two"),
        ({"activation": None}, "activation to be a SwiGLU or a SiTU"),
        ({"out": DATA}, "out to be a pair"),
        ({"out": (DATA, None)}, "the scales of out to be a tensor"),
        ({"out": (DATA, torch.empty(4, 2))}, r"the scales of out to have shape \[4, 1\]"),
        ({"out": (DATA[:1].expand(4, 16), torch.empty(4, 1))}, "the data of out to have its own memory"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.activate(**{"gate_up": torch.ones(4, 32)} | change)
