"""`activate` on all rows and in each layout, on every back end."""

import pytest
import torch

import anygemm
from groups import KINDS, grouped_operands
from layers import ACTIVATIONS, GEGLUS, UNGATED, block_maxima, exact_activation, gates_and_ups
from oracle import FP8, Guarded, assert_within, exact_values, random_values, restride, same_bits

UNWRITTEN = 0xFF


def random_gate_up(*shape, device, dtype=torch.bfloat16):
    return (1.5 * torch.randn(shape, generator=torch.Generator(device).manual_seed(0), device=device)).to(dtype)


def assert_activated(pair, gate_up, activation=ACTIVATIONS["silu"], block=128, power_of_two=False, interleaved=False):
    """Each scale fits its block, and each value is within half a step of FP8."""
    exact = exact_activation(*gates_and_ups(gate_up.double(), activation, interleaved), activation)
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
        ({"activation": None}, "activation to be a SwiGLU, SiTU, GeGLU or Ungated"),
        ({"out": DATA}, "out to be a pair"),
        ({"out": (DATA, None)}, "the scales of out to be a tensor"),
        ({"out": (DATA, torch.empty(4, 2))}, r"the scales of out to have shape \[4, 1\]"),
        ({"out": (DATA[:1].expand(4, 16), torch.empty(4, 1))}, "the data of out to have its own memory"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.activate(**{"gate_up": torch.ones(4, 32)} | change)


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("activation", [*GEGLUS, *UNGATED], ids=repr)
def test_gelu_and_functions_with_no_gate(device, activation):
    gate_up = random_gate_up(3, 272, device=device)
    gate_up[0], gate_up[1, :3] = 0, torch.tensor([-200, 200, 1e-3])
    gate_up[2] = -2 - gate_up[2].abs() / 4  # Only here does FP8 tell the two GELUs apart.
    assert_activated(anygemm.activate(gate_up, activation=activation), gate_up, activation)


@pytest.mark.parametrize("activation", [*GEGLUS, *UNGATED], ids=repr)
@pytest.mark.gpu
def test_nan_stays_nan(device, activation):
    pair = anygemm.activate(torch.full((1, 32), torch.nan, device=device), activation=activation)
    assert exact_values(pair, (1, 128)).isnan().all()


@pytest.mark.parametrize(
    "columns", [272, pytest.param(2880, marks=pytest.mark.gpu), pytest.param(7, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("interleaved", [pytest.param(False, marks=pytest.mark.gpu), True])
@pytest.mark.parametrize("kind", KINDS)
def test_each_expert_gets_its_own_bias(device, kind, interleaved, columns):
    counts = [2, 0, 3]
    case = grouped_operands(kind, counts, 1, 1, device, alignment=4)
    is_live = ~case.x[1][..., 0].isnan()
    gate_up = random_gate_up(*is_live.shape, 2 * columns, device=device)
    bias = random_values((3, 2 * columns), device, 1)
    codes, scales = run(gate_up, **case.options, interleaved=interleaved, bias=bias)
    sums = gate_up[is_live].double() + bias.repeat_interleave(torch.tensor(counts, device=device), 0)
    assert_activated((codes[is_live].view(FP8), scales[is_live]), sums, interleaved=interleaved)
    assert (codes[~is_live] == UNWRITTEN).all()


def test_a_bias_with_no_layout(device):
    gate_up, bias = random_gate_up(2, 3, 64, device=device), random_values((128,), device, 1, torch.float32)[::2]
    assert_activated(anygemm.activate(gate_up, bias=bias), gate_up.double() + bias)


def test_a_row_whose_expert_has_no_bias_is_dead(device):
    row_experts = torch.tensor([0, 2, 1], dtype=torch.int32, device=device)
    gate_up = random_gate_up(3, 32, device=device)
    codes, _ = run(gate_up, row_experts=row_experts, alignment=1, bias=gate_up[:2])
    assert (codes == UNWRITTEN).all(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bias": torch.ones(1, 8)}, r"bias to have shape \[8\]"),
        ({"bias": torch.ones(3, 8), "ends": torch.ones(2, dtype=torch.int32)}, r"bias to have shape \[2, 8\]"),
        ({"bias": torch.ones(8).double()}, "bias to have dtype"),
        ({"interleaved": "yes"}, "interleaved to be True or False"),
        ({"interleaved": True, "activation": UNGATED[0]}, "interleaved to be False for Ungated"),
    ],
)
def test_bad_biases_and_gates(options, message):
    with pytest.raises(anygemm.ArgumentError, match=message):
        anygemm.activate(torch.ones(4, 8), **options)
