"""A shortcut must find the very program that the whole key would."""

import functools
import random
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from anygemm.runtime import program_cache
from anygemm.runtime.program_cache import IDLE_SECONDS, MIN_PROGRAMS, STEP_SECONDS, Entry, ProgramCache

CALL = ("operation", "settings", "options")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def with_shortcut(*tensors):
    cache, program = ProgramCache(), Entry(None)
    cache.add(cache.find(CALL, tensors, []), program)
    assert cache.find(CALL, tensors, []) is program
    return cache, program


def matrix():
    return torch.empty(4, 4, device=DEVICE)


def test_a_call_that_recurs_reads_no_metadata_and_gives_its_own_addresses(monkeypatch):
    cache, program = with_shortcut(matrix(), None, matrix())
    monkeypatch.delattr(program_cache, "_key")
    tensors, pointers = (matrix(), None, matrix()), []
    assert cache.find(CALL, tensors, pointers) is program
    assert pointers == [tensors[0].data_ptr(), 0, tensors[2].data_ptr()]


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.view(2, 8),
        lambda x: x.view(1, 4, 4),
        lambda x: x.T,
        lambda x: x[:1].expand(4, 4),
        lambda x: x.view(torch.int32),
        lambda x: x.new_empty(17)[1:].view(4, 4),
        lambda x: x.to("meta"),
        pytest.param(lambda x: x.cpu(), marks=pytest.mark.gpu),
        lambda x: (x.untyped_storage().resize_(0), x)[1],
    ],
)
def test_as_many_elements_in_another_form_take_no_shortcut(change):
    cache, _ = with_shortcut(matrix(), matrix())
    assert isinstance(cache.find(CALL, (matrix(), change(matrix())), []), tuple)


def test_a_view_from_the_middle_of_a_freed_storage_gets_no_program():
    cache, _ = with_shortcut(matrix())
    view = matrix().repeat(2, 1)[4:]
    view.untyped_storage().resize_(0)
    assert isinstance(cache.find(CALL, (view,), []), tuple)


def test_absent_tensors_and_options_keep_their_places():
    cache, _ = with_shortcut(matrix(), None)
    assert isinstance(cache.find(CALL, (None, matrix()), []), tuple)
    assert isinstance(cache.find((*CALL[:2], "others"), (matrix(), None), []), tuple)


def test_many_forms_of_one_size_each_keep_their_program():
    cache, forms = ProgramCache(), [torch.empty(2**power, 2 ** (9 - power)) for power in range(10)]
    for index, form in enumerate(forms):
        cache.add(cache.find(CALL, (form,), []), Entry(index))
    assert [cache.find(CALL, (form,), []).program for form in forms * 3] == [*range(10)] * 3


def test_what_only_the_guard_minds_costs_no_new_program():
    cache, program = with_shortcut(matrix(), matrix())
    twice = matrix()
    with torch.inference_mode():
        assert cache.find(CALL, (matrix(), matrix()), []) is program
    for tensors in (twice, twice), (torch.nn.Parameter(matrix(), requires_grad=False), matrix()):
        assert cache.find(CALL, tensors, []) is program


def test_a_torch_without_guards_only_loses_the_shortcut(monkeypatch):
    monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    cache, program = with_shortcut(matrix())
    assert cache.find(CALL, (matrix(),), []) is program


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compile_only", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        torch.Tensor.to_sparse,
        torch.Tensor.to_sparse_csr,
    ],
    ids=["nested", "jagged", "coo", "csr"],
)
def test_a_tensor_without_strides_is_refused_after_calls_with_a_guard(spoil, compile_only):
    a, b, d = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((48, 128), (64, 128), (48, 64)))
    with settings.scoped(backend="reference", compile_only=compile_only):
        for _ in range(4):
            compat.bf16_gemm_nt(a, b, d)
        with pytest.raises(anygemm.ArgumentError, match="a to be a dense tensor"):
            compat.bf16_gemm_nt(spoil(a), b, d)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(program_cache, "monotonic", lambda: clock.now)
    return clock


def misses(cache, tokens, calls=1, program=None):
    """Whether the first of these calls had to be planned. The third takes a shortcut."""
    tensors, found = (torch.empty(1).expand(tokens),), []
    for _ in range(calls):
        found.append(cache.find(CALL, tensors, []))
        if isinstance(found[-1], tuple):
            cache.add(found[-1], Entry(program or tokens))
        else:
            assert found[-1].program == (program or tokens)
    return isinstance(found[0], tuple)


@pytest.mark.parametrize("layers", [1, 3])
def test_new_lengths_soon_stop_adding_to_the_cache(clock, layers):
    cache, sizes, rate = ProgramCache(), [], 32
    for step in range(120 * rate):
        clock.now = step / rate
        misses(cache, 1 + step, layers)
        sizes.append(len(cache))
    steady = round((STEP_SECONDS + IDLE_SECONDS) * rate)
    assert set(sizes[steady:]) == {steady}
    assert len(cache._queue) + len(cache._newcomers) == steady
    assert len(cache._shortcuts) == len(cache._short_keys) == (steady if layers > 1 else 0)


def test_thousands_of_calls_that_recur_stay_among_new_ones(clock):
    cache, recurring, planned = ProgramCache(), 2000, 0
    for step in range(8 * recurring):
        clock.now = step * (IDLE_SECONDS - 1) / recurring
        planned += misses(cache, 1 + step % recurring)
        if step % 8 == 0:
            misses(cache, 10 * recurring + step)
    assert planned == recurring
    assert len(cache) < 1.25 * recurring


def test_a_pause_drops_nothing_until_new_calls_come_and_never_the_last_few(clock):
    cache = ProgramCache()
    assert all(misses(cache, tokens) for tokens in range(1, 1000))
    clock.now += 3600
    assert not any(misses(cache, tokens) for tokens in range(1, 1000))
    for tokens in range(1000, 1400):
        clock.now += 3600
        misses(cache, tokens)
    assert len(cache) == MIN_PROGRAMS


def test_calls_that_two_threads_both_plan_do_not_lift_the_bound(clock, monkeypatch):
    monkeypatch.setattr(program_cache, "MAX_PROGRAMS", 8)
    cache = ProgramCache()
    for key in (*sorted([*range(8)] * 2), *range(8, 40)):
        cache.add((key,), Entry(key))
        assert len(cache) <= 8


def test_a_dropped_program_is_freed_though_it_had_a_shortcut(clock, monkeypatch):
    monkeypatch.setattr(program_cache, "MIN_PROGRAMS", 0)
    cache, program = ProgramCache(), torch.nn.Identity()
    misses(cache, 1, 3, program)
    is_alive = weakref.ref(program)
    del program
    for tokens in (2, 3):
        assert is_alive()
        clock.now += IDLE_SECONDS
        misses(cache, tokens)
    assert not is_alive()
    assert misses(cache, 1)


def test_threads_that_drop_each_others_programs_still_find_the_right_ones(clock, monkeypatch, request):
    def work(seed):
        draw = random.Random(seed)
        for _ in range(2000):
            clock.now += 1
            misses(cache, draw.randint(1, 200), 3)

    monkeypatch.setattr(program_cache, "MIN_PROGRAMS", 16)
    request.addfinalizer(functools.partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    cache = ProgramCache()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert cache._programs.keys() <= {key for _, key, _ in (*cache._queue, *cache._newcomers)}
    assert len(cache._queue) < 100
