"""The names of `deep_gemm.testing`. As in DeepGEMM, the function `bench` hides the module that holds it."""

from anygemm.compat.testing.bench import bench, bench_kineto
from anygemm.compat.testing.numeric import assert_bitwise_equal, calc_diff, count_bytes
from anygemm.compat.testing.utils import get_arch_major, ignore_env, test_filter

__all__ = [
    "assert_bitwise_equal",
    "bench",
    "bench_kineto",
    "calc_diff",
    "count_bytes",
    "get_arch_major",
    "ignore_env",
    "test_filter",
]
