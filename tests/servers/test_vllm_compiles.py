"""With no GPU, each Triton kernel of the engine's that a sparse model launches is compiled for SM80 and SM86.

None is run, so results mean nothing. Triton's interpreter must be off: give pytest `--confcutdir tests/servers`.
"""

from types import SimpleNamespace

import pytest
import triton
from triton.backends.compiler import GPUTarget

from anygemm.core.device import TARGETS
from anygemm.runtime.backends import is_interpreting
from servers import test_vllm_v4_before_hopper as v4
from servers.ranks import ARCH, HAS_GPU
from servers.steps import Span
from servers.test_vllm_sparse import run_model
from servers.test_vllm_weight_only import whole_deepseek

pytestmark = pytest.mark.skipif(HAS_GPU or is_interpreting() or ARCH != 80, reason="see the module's docstring")
CARDS = (TARGETS["sm80"], TARGETS["sm86"])

serve = v4.serve
current = SimpleNamespace(index=0, names=None)  # The plug-in keeps one test's `run` for the later ones.


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    """The names of the kernels."""
    run, names = triton.JITFunction.run, set()
    current.names = names

    def compile_only(kernel, *args, warmup, **options):
        for current.index, card in enumerate(CARDS):
            metadata = run(kernel, *args, warmup=True, **options).metadata
            assert (metadata.arch, metadata.shared <= card.shared_memory) == (f"sm{card.arch}", True), metadata.name
        current.names.add(kernel.fn.__qualname__)

    driver = SimpleNamespace(
        get_current_device=lambda: current.index,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", CARDS[current.index].arch, 32),
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    yield names
    print(*sorted(names), sep="\n")


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_deepseek_v32(compiled, build, monkeypatch, cache):
    built = whole_deepseek(build, monkeypatch, cache)
    run_model(built, [Span(0, 0, 150)])
    run_model(built, [Span(0, 150, 151), Span(1, 0, 5)])
    assert compiled


@pytest.mark.parametrize("compression", v4.COMPRESSIONS)
def test_deepseek_v4s_attention(compiled, serve, compression):
    built = serve(compression)
    for spans in v4.STEPS:
        v4.run_step(built, spans)
    assert any("compress" in name and "sparse_attn" in name for name in compiled) == (compression > 1)
