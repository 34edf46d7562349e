import itertools
import math
import struct

import pytest
import torch

import anygemm
from anygemm.bench.timing import default_device
from indexing import GARBAGE, NAN_BYTE, nan_cache, random_paged, read_slots, slots_of, stepped, write_slots
from oracle import FP8, Guarded, restride, same_bits
from planning import empty, plan

# Page size, head size, bytes between pages and bytes before the first: aligned to 16, to 4, and not at all.
LAYOUTS = [(64, 128, 0, 0), (3, 128, 20, 0), (1, 37, 2, 1)]


def random_values(tokens, head_size, device, dtype=torch.bfloat16):
    """Keys of many magnitudes, some of them under the floor."""
    generator = torch.Generator().manual_seed(0)
    magnitudes = torch.exp2(torch.rand(tokens, 1, generator=generator) * 24 - 18)
    return (torch.randn(tokens, head_size, generator=generator) * magnitudes).to(device, dtype)


def quantized(keys, power_of_two=False):
    values = keys.float().cpu()
    scales = values.abs().amax(1).clamp(min=1e-4) / 448
    if power_of_two:
        scales = scales.double().log2().ceil().exp2().float()
    data = (values * scales.reciprocal()[:, None]).clamp(-448, 448).to(FP8)
    return data.to(keys.device), scales.to(keys.device)


def memory_of(cache):
    return cache.as_strided((cache.untyped_storage().nbytes(),), (1,), 0)


def assert_stores(keys, slots, page_size, gap=0, offset=0, pages=5, **options):
    """Every byte is compared, those between the pages and of two spare pages on each side included."""
    cache, expected = (nan_cache(pages + 4, page_size, keys.shape[1], keys.device, gap, offset) for _ in range(2))
    assert anygemm.store_keys(keys, cache[2:-2], slots, **options) is None
    is_live = (slots >= 0) & (slots < pages * page_size)
    write_slots(expected[2:-2], slots[is_live].long(), *quantized(keys[is_live], **options))
    assert torch.equal(memory_of(cache), memory_of(expected))


def summed(lengths, like):
    return like.new_tensor([0, *itertools.accumulate(lengths)])


def packed(call, lengths):
    positions = [torch.arange(length, device=call.cache.device) for length in lengths]
    return read_slots(call.cache, torch.cat([slots_of(call, *request) for request in enumerate(positions)]))


def assert_same_keys(keys, expected):
    assert all(same_bits(*parts) for parts in zip(keys, expected, strict=True))


def test_a_page_holds_its_keys_and_then_their_scales(device):
    keys = torch.tensor([[448.0, -2, 0, 1], [7, 896, -896, 0.5]], device=device)
    cache = torch.zeros(2, 2, 1, 8, dtype=torch.uint8, device=device)
    anygemm.store_keys(keys, cache, torch.tensor([3, 2], device=device))
    page = bytes([0x46, 0x7E, 0xFE, 0x28, 0x7E, 0xC0, 0x00, 0x38]) + struct.pack("<2f", 2, 1)
    assert bytes(cache.flatten().tolist()) == bytes(16) + page

    table, cu_lengths = (torch.tensor(values, dtype=torch.int32, device=device) for values in ([[1]], [0, 2]))
    data, scales = anygemm.gather_keys(cache, table, cu_lengths, total=2)
    assert torch.equal(data.float() * scales[:, None], keys.flip(0))


@pytest.mark.parametrize(("page_size", "head_size", "gap", "offset"), LAYOUTS)
def test_keys_reach_their_slots_in_any_layout(device, page_size, head_size, gap, offset):
    slots = torch.randperm(40 * page_size, generator=torch.Generator().manual_seed(0))[:37].to(device)
    assert_stores(random_values(37, head_size, device), slots, page_size, gap, offset, pages=40)


@pytest.mark.parametrize(("dtype", "power_of_two"), [(torch.float16, True), (torch.float32, False)])
def test_strided_keys_of_any_dtype_are_stored(device, dtype, power_of_two):
    keys = random_values(20, 128, device, dtype)
    keys[3] = 0
    slots = stepped(torch.arange(50, 70, device=device))
    assert_stores(restride(keys, "stepped"), slots, 64, power_of_two=power_of_two)


@pytest.mark.parametrize("index", GARBAGE)
def test_slots_outside_the_cache_are_skipped(device, index):
    slots = torch.tensor([*GARBAGE[index], -64, 320, 319, 0], dtype=index, device=device)
    keys = random_values(len(slots), 128, device)
    keys[:-2] = math.nan
    assert_stores(keys, slots, 64)


def test_a_key_wider_than_a_tile_has_one_scale(device):
    keys, slots = random_values(3, 9000, device), torch.tensor([4, 0, 1], device=device)
    keys[0, 5], keys[1, -1] = 1000, -1000
    assert_stores(keys, slots, 2)

    cache, keys[2, 7] = nan_cache(3, 2, 9000, device).zero_(), math.nan
    anygemm.store_keys(keys, cache, slots)
    gathered = anygemm.gather_keys(cache, slots[None, 1:], summed([2], slots), total=2)
    assert_same_keys(gathered, read_slots(cache, slots[1:]))
    assert gathered.scales.isnan().tolist() == [False, True]


@pytest.mark.parametrize(("page_size", "head_size", "gap", "offset"), LAYOUTS)
def test_requests_are_packed_in_order_from_any_layout(device, page_size, head_size, gap, offset):
    lengths = [0, 130, 1, 0, 0, 64, 7, 0]
    call = random_paged([[n] for n in lengths], device, 1, head_size, page_size, gap=gap, offset=offset)
    keys = anygemm.gather_keys(call.cache, call.page_table, summed(lengths, call.lengths), total=sum(lengths))
    assert_same_keys(keys, packed(call, lengths))
    assert keys.data.is_contiguous()


@pytest.mark.parametrize("total", [70, 300])
def test_out_gets_the_keys_that_fit_and_keeps_its_other_rows(device, total):
    call = random_paged([[60], [40]], device, 1, index=torch.int64)
    data, scales = (
        Guarded((total, 32), torch.float32, device, (36, 1)),
        Guarded((total, 1), torch.float32, device, (3, 1)),
    )
    out, cu_lengths = (data.tensor.view(FP8), scales.tensor), stepped(call.lengths.new_tensor([2, 62, 102]))
    expected = [part.clone() for part in out]
    for whole, part in zip(expected, packed(call, [60, 40]), strict=True):
        whole.squeeze(1)[2:102] = part[: total - 2]
    with anygemm.override(num_sms=1):
        result = anygemm.gather_keys(call.cache.squeeze(2), stepped(call.page_table), cu_lengths, out=out)
    assert all(given is returned for given, returned in zip(out, result, strict=True))
    assert_same_keys(out, expected)
    data.check()
    scales.check()


@pytest.mark.parametrize("index", GARBAGE)
def test_garbage_lengths_and_pages_stay_inside_the_buffers(device, index):
    """The cache is zeros between NaN pages, so a row is either zeros or as it was."""
    cache = nan_cache(6, 64, 128, device)[2:-2].zero_()
    garbage = torch.tensor(GARBAGE[index], dtype=index, device=device)
    table = torch.stack([garbage[:4], garbage[1:]], dim=1)
    for cu_lengths in (garbage, garbage.flip(0), garbage.roll(2), garbage.new_tensor([0, 190, 3, -7, 500])):
        data, scales = Guarded((200, 32), torch.float32, device), Guarded((200,), torch.float32, device)
        out = anygemm.gather_keys(cache, table, cu_lengths, out=(data.tensor.zero_().view(FP8), scales.tensor.zero_()))
        assert not any(part.view(torch.uint8).any() for part in out)
        data.check()
        scales.check()


def test_a_request_ends_with_its_row_of_the_table(device):
    call = random_paged([[64], [64]], device, 1)
    out = torch.zeros(110, 128, device=device).to(FP8), torch.zeros(110, device=device)
    anygemm.gather_keys(call.cache, call.page_table[:, :1], summed([100, 10], call.lengths), out=out)
    assert same_bits(out[1][out[1] != 0], packed(call, [64, 10])[1])
    assert not out[1][64:100].any()


def test_empty_calls_write_nothing(device):
    cache, slots = nan_cache(2, 64, 128, device), torch.zeros(3, dtype=torch.int32, device=device)
    keys, table = torch.ones(3, 128, device=device), slots.view(1, 3)
    anygemm.store_keys(keys[:0], cache, slots[:0])
    anygemm.store_keys(keys, cache[:0], slots)
    assert (cache == NAN_BYTE).all()
    assert anygemm.gather_keys(cache, table, slots[:2], total=0).data.shape == (0, 128)
    out = keys.to(FP8), keys[:, 0].clone()
    anygemm.gather_keys(cache, table[:0], slots[:1] + 3, out=out)
    anygemm.gather_keys(cache, table[:, :0], summed([3], slots), out=out)
    anygemm.gather_keys(cache[:0], table, summed([3], slots), out=out)
    assert all((part.float() == 1).all() for part in out)


def test_writes_are_seen_by_autograd():
    device = default_device()
    cache, slots = nan_cache(1, 64, 128, device), torch.zeros(1, dtype=torch.int64, device=device)
    out = torch.empty(1, 128, dtype=FP8, device=device), torch.empty(1, device=device)
    before = [tensor._version for tensor in (cache, *out)]
    anygemm.store_keys(random_values(1, 128, device), cache, slots)
    anygemm.gather_keys(cache, slots[None], summed([1], slots), out=out)
    assert all(tensor._version > version for tensor, version in zip((cache, *out), before, strict=True))


CACHE, TABLE = torch.zeros(2, 4, 1, 12, dtype=torch.uint8), torch.zeros(3, 2, dtype=torch.int32)
OUT = torch.zeros(5, 8).to(FP8), torch.zeros(5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": torch.ones(3, 12)}, r"keys to have shape \[tokens, 8\]"),
        ({"keys": torch.ones(3, 8).to(FP8)}, "keys to have dtype"),
        ({"slots": torch.arange(4)}, r"slots to have shape \[3\]"),
        ({"slots": torch.zeros(3)}, "slots to have dtype"),
        ({"cache": None}, "cache to be a tensor"),
        ({"cache": CACHE[:1].expand(2, -1, -1, -1)}, "cache to have its own memory"),
        ({"cache": CACHE[:, ::2]}, "cache to be contiguous within each page"),
        ({"power_of_two": "ue8m0"}, "power_of_two to be True or False"),
    ],
)
def test_bad_stores_are_refused(change, message):
    with pytest.raises(anygemm.ArgumentError, match=f"store_keys: expected {message}"):
        anygemm.store_keys(**{"keys": torch.ones(3, 8), "cache": CACHE, "slots": torch.arange(3)} | change)
    assert not CACHE.any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "total or out to be given"),
        ({"total": -1}, "total to be an integer"),
        ({"total": torch.tensor(3)}, "total to be an integer"),
        ({"total": 3, "cu_lengths": torch.arange(3)}, r"cu_lengths to have shape \[4\]"),
        ({"total": 3, "cu_lengths": torch.zeros(4)}, "cu_lengths to have dtype"),
        ({"total": 3, "page_table": TABLE[0]}, "page_table to have shape"),
        ({"total": 4, "out": OUT}, r"the data of out to have shape \[4, 8\]"),
        ({"out": OUT[0]}, "out to be a pair"),
        ({"out": (OUT[0], None)}, "the scales of out to be a tensor"),
        ({"out": (OUT[0].float(), OUT[1])}, "the data of out to have dtype"),
        ({"out": (OUT[0], OUT[1][:4])}, r"the scales of out to have shape \[5\]"),
    ],
)
def test_bad_gathers_are_refused(change, message):
    with pytest.raises(anygemm.ArgumentError, match=f"gather_keys: expected {message}"):
        anygemm.gather_keys(**{"cache": CACHE, "page_table": TABLE, "cu_lengths": torch.arange(4)} | change)


@pytest.mark.parametrize(("head_size", "warns"), [(128, False), (37, True)])
def test_a_cache_that_is_moved_byte_by_byte_warns(head_size, warns):
    cache, slots = empty(9, 64, 1, head_size + 4, dtype=torch.uint8), empty(4, dtype=torch.int32)
    store = plan(anygemm.store_keys, empty(4, head_size), cache, slots)
    gather = plan(anygemm.gather_keys, cache, empty(3, 9, dtype=torch.int32), slots, total=100)
    assert [bool(each.slow_paths) for each in (store, gather)] == [warns, warns]


def test_spare_rows_launch_no_more_blocks():
    tensors = empty(9, 64, 1, 132, dtype=torch.uint8), empty(3, 9, dtype=torch.int32), empty(4, dtype=torch.int32)
    large, huge = (plan(anygemm.gather_keys, *tensors, total=total).steps[0].grid for total in (1 << 20, 1 << 30))
    assert large == huge
    assert plan(anygemm.gather_keys, *tensors, total=1 << 20, changes={"num_sms": 3}).steps[0].grid == 3


@pytest.mark.gpu
def test_a_graph_is_right_on_new_keys_slots_and_lengths():
    device = default_device()
    cache, keys = nan_cache(4, 64, 128, device), random_values(128, 128, device)
    slots, table = torch.arange(128, device=device), torch.tensor([[0], [1]], dtype=torch.int32, device=device)
    cu_lengths = summed([64, 64], table)

    def run():
        anygemm.store_keys(keys, cache, slots)
        return anygemm.gather_keys(cache, table, cu_lengths, total=128)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = run()
    keys.normal_()
    slots += 128
    table += 2
    cu_lengths.copy_(summed([10, 30], table))
    graph.replay()
    assert_same_keys([part[:40] for part in replayed], quantized(torch.cat([keys[:10], keys[64:94]])))


@pytest.mark.gpu
def test_offsets_pass_two_to_the_31():
    """In the pages of the cache, and in the rows of the keys and of the result."""
    device, far = default_device(), (1 << 30) + 16
    memory = torch.empty(2 * far + 16384, dtype=torch.uint8, device=device)
    cache = memory.as_strided((3, 64, 1, 132), (far, 132, 132, 1))
    data = memory.view(FP8).as_strided((3, 128), (far, 1), 12288)
    keys = torch.empty(2 * far + 128, dtype=torch.bfloat16, device=device).as_strided((3, 128), (far, 1))
    keys.copy_(random_values(3, 128, device))
    slots, table = torch.tensor([0, 64, 128], device=device), torch.arange(3, dtype=torch.int32, device=device)
    anygemm.store_keys(keys, cache, slots.int())
    out = data, torch.empty(3, device=device)
    anygemm.gather_keys(cache, table[:, None], summed([1, 1, 1], table), out=out)
    assert_same_keys(out, quantized(keys))
    assert same_bits(cache[2].flatten()[:128], data[2].view(torch.uint8))
