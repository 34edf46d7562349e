import pytest
import torch

import anygemm
from oracle import FP8, random_pair

X, WEIGHT = random_pair((4, 256), (1, 128), "cpu"), random_pair((200, 256), (128, 128), "cpu")


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


BAD_CALLS = {
    "weight to be a pair .* got Tensor": {"weight": WEIGHT[0]},
    "x to be a pair .* got 3 items": {"x": (*X, None)},
    "scales of weight to be a tensor, got float": {"weight": (WEIGHT[0], 1.0)},
    "data of weight to be a tensor, got NoneType": {"weight": (None, WEIGHT[1])},
    "x, unless it is a pair .* got torch.float8_e4m3fn": {"x": X[0]},
    "x, unless it is a pair .* got torch.float64": {"x": X[0].double()},
    "x.* at least 1 dimension": {"x": torch.tensor(1.0)},
    "data of x to have dtype torch.float8_e4m3fn or .*, got torch.float8_e5m2": {
        "x": (X[0].view(torch.float8_e5m2), X[1])
    },
    "data of x .* got torch.float8_e4m3fnuz": {"x": (X[0].view(torch.float8_e4m3fnuz), X[1])},
    "scales of x to have dtype .* got torch.float64": {"x": (X[0], X[1].double())},
    r"scales of x to split its shape \[4, 256\] .* got shape \[4, 3\]": {"x": (X[0], torch.ones(4, 3))},
    r"scales of x to have 2 dimensions .* got shape \[2\]": {"x": (X[0], torch.ones(2))},
    r"x to have 256 columns like weight \[200, 256\], got shape \[4, 128\]": {"x": torch.ones(4, 128)},
    "weight to have 2 dimensions": {"weight": (WEIGHT[0][None], WEIGHT[1][None])},
    r"bias to have shape \[200\], got \[4\]": {"bias": torch.ones(4)},
    "bias to have dtype": {"bias": torch.ones(200, dtype=torch.int32)},
    "bias to be on cpu .* got meta": {"bias": torch.ones(200, device="meta")},
    "bias to be a dense tensor": {"bias": torch.ones(200).to_sparse()},
    r"out to have shape \[4, 200\], got \[200, 4\]": {"out": torch.ones(200, 4)},
    "out to have dtype .* got torch.int32": {"out": torch.ones(4, 200, dtype=torch.int32)},
    "out to have dtype torch.float16, got torch.float32": {"out_dtype": torch.float16},
    "out to have its own memory": {"out": torch.ones(200).expand(4, 200)},
    "x to have memory of its own": {"x": freed(torch.ones(4, 256))},
    r"scales of x to split its shape \[4, 1024\]": {"x": (X[0].repeat(1, 4), torch.ones(4, 1, dtype=torch.int32))},
    "out to need no gradient": {"out": torch.ones(4, 200, requires_grad=True)},
    "out to be given": {"out": None, "accumulate": True},
    "out_dtype.* got torch.float64": {"out": None, "out_dtype": torch.float64},
    r"accumulate to be True or False, got \[\]": {"accumulate": []},
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_is_named_and_nothing_is_written(message):
    out = torch.full((4, 200), 7.0)
    anygemm.linear(torch.ones(4, 256), WEIGHT, out=out.clone())  # A cached plan must not let a bad call through.
    with pytest.raises(anygemm.ArgumentError, match=f"^linear: expected (the )?.*{message}") as caught:
        anygemm.linear(**{"x": X, "weight": WEIGHT, "out": out, **BAD_CALLS[message]})
    assert isinstance(caught.value, ValueError)
    assert isinstance(caught.value, RuntimeError)
    assert (out == 7).all()


def test_a_size_past_the_limit_is_refused_before_any_memory_is_taken():
    x = torch.zeros(1, 256).to(FP8).expand(1 << 31, 256), torch.ones(1, 1)
    with pytest.raises(anygemm.ArgumentError, match=r"x to have at most \d+ rows"):
        anygemm.linear(x, WEIGHT)
