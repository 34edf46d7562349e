from anygemm import compat
from anygemm.bench.libraries import Library
from anygemm.bench.prenorm import Prenorm
from anygemm.bench.timing import default_device

OURS = Library("anygemm")


def test_the_prenorm_case_checks_both_results(monkeypatch):
    case, right = Prenorm(70, 24, 16384), compat.tf32_hc_prenorm_gemm
    assert case.measure([OURS], default_device())[OURS].problem is None

    def double_the_squares(a, b, d, sqr_sum, num_splits):
        right(a, b, d, sqr_sum, num_splits)
        sqr_sum *= 2

    monkeypatch.setattr(compat, "tf32_hc_prenorm_gemm", double_the_squares)
    assert "wrong result" in case.measure([OURS], default_device())[OURS].problem
