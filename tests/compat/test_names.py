import pkgutil

import pytest

from anygemm import compat


@pytest.mark.parametrize(
    ("module", "name"),
    [(compat.utils.layout, "get_mn_major_tma_aligned_tensor"), (compat.utils.math, "per_token_cast_to_fp8")],
)
def test_utilities_resolve_at_every_level(module, name):
    assert name in module.__all__
    for each in module.__all__:
        assert getattr(compat, each) is getattr(compat.utils, each) is getattr(module, each)


def test_names_that_would_turn_on_a_missing_feature_are_absent():
    probed = ["set_compile_mode", "fp8_mega_moe", "tf32_hc_prenorm_gemm", "fp8_einsum"]
    assert [name for name in probed if hasattr(compat, name)] == []


def test_no_submodule_hides_a_function():
    modules = [module.name for module in pkgutil.iter_modules(compat.__path__)]
    assert [name for name in modules if callable(getattr(compat, name, None))] == []
