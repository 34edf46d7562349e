"""The named tuples that functions return load with `torch.load`'s defaults."""

import io

import pytest
import torch
from torch.utils._pytree import tree_flatten

import anygemm
from anygemm import compat
from calls import floats, integers
from fp4 import FP4, UE8M0

# Saved files hold these paths.
RESULTS = {
    "fp8": ("core.formats.Quantized", lambda: anygemm.quantize(floats(4, 64))),
    "ue8m0": ("core.formats.Quantized", lambda: anygemm.quantize(floats(4, 64), scale_dtype=UE8M0)),
    "fp4": ("core.formats.Quantized", lambda: anygemm.quantize(floats(4, 64), dtype=FP4)),
    "prepared": ("gemm.preparation.Prepared", lambda: anygemm.prepare(anygemm.quantize(floats(4, 256), dtype=FP4))),
    "permuted": ("experts.permutation.Permuted", lambda: anygemm.permute(floats(1, 64), integers([[0]]), 1)),
    "attended": ("attention.functions.Attended", lambda: anygemm.Attended(floats(1, 2, 8), floats(1, 2))),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_comes_back_with_its_fields(name):
    (path, make), file = RESULTS[name], io.BytesIO()
    saved = make()
    torch.save(saved, file)
    assert "\n".join(f"anygemm.{path}".rsplit(".", 1)).encode() in file.getvalue()
    loaded = torch.load(io.BytesIO(file.getvalue()))
    (ours, structure), (theirs, loaded_structure) = tree_flatten(saved), tree_flatten(loaded)
    assert loaded_structure == structure
    for one, other in zip(ours, theirs, strict=True):
        assert (one.dtype, one.shape, one.stride()) == (other.dtype, other.shape, other.stride())
        assert torch.equal(
            *(torch.empty(0, dtype=torch.uint8, device=t.device).set_(t.untyped_storage()) for t in (one, other))
        )


def test_a_single_word_still_states_its_block():
    pair, file = compat.per_token_cast_to_fp8(floats(4, 128), True, 128, True), io.BytesIO()
    torch.save(pair, file)
    assert torch.equal(anygemm.dequantize(torch.load(io.BytesIO(file.getvalue()))), anygemm.dequantize(pair))
