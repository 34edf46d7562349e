"""A shortcut must find the very program that the whole key would."""

import pytest
import torch

import anygemm
from anygemm import compat
from anygemm.core import settings
from anygemm.runtime import program_cache
from anygemm.runtime.program_cache import ProgramCache

CALL = ("operation", "settings", "options")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def with_shortcut(*tensors):
    cache, program = ProgramCache(), object()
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
        cache.add(cache.find(CALL, (form,), []), index)
    assert [cache.find(CALL, (form,), []) for form in forms * 3] == [*range(10)] * 3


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
