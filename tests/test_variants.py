"""What CI compiles, and how two commits' machine code is compared."""

import re
import runpy
from pathlib import Path

TOOLS = Path(__file__).parents[1] / "tools"


def test_every_entry_kernel_has_a_variant():
    variants = runpy.run_path(TOOLS / "variants.py")
    sources = "".join(path.read_text() for path in variants["PACKAGE"].rglob("*.py"))
    launched = set(re.findall(r'"(anygemm\.[\w.]+\.device\.\w+):', sources))
    assert launched == {call.kernel.partition(":")[0] for call, _ in variants["kernels"](["sm80"])}


def test_a_comparison_ignores_names_and_reports_changed_code():
    differences = runpy.run_path(TOOLS / "compare_kernels.py")["differences"]
    assert differences({"a1": "sm90 gemm"}, {"a1": "sm90 renamed"}) == []
    assert differences({"a1": "sm90 gemm", "b2": "sm80 copy"}, {"c3": "sm90 gemm", "b2": "sm80 copy"}) == [
        "- sm90 gemm",
        "+ sm90 gemm",
    ]
