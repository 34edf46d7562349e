"""E4M3 casts in other projects' Triton kernels, before SM89. Installing them lasts, so this file runs as a child."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompilationError

from anygemm.primitives import software_casts

COUNT, BLOCK = 1 << 16, 256


@triton.jit
def round_trip(values, codes, decoded, block: tl.constexpr):
    """Casts by a store, by a masked load's filler, and outright."""
    places = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(codes + places, tl.load(values + places))
    tl.debug_barrier()
    tl.store(decoded + places, tl.load(codes + places, places >= 0, 0.0).to(tl.float32))


def compile_for(arch):
    signature = {"values": "*bf16", "codes": "*fp8e4nv", "decoded": "*fp32", "block": "constexpr"}
    return triton.compile(ASTSource(round_trip, signature, {"block": BLOCK}), GPUTarget("cuda", arch, 32)).asm["ptx"]


def compiles():
    with pytest.raises(CompilationError, match="fp8e4nv"):
        compile_for(80)
    software_casts.install()
    assert "e4m3" not in compile_for(80)
    assert "e4m3" in compile_for(89)


def rounds_as_the_hardware_does():
    software_casts.install()
    values = torch.arange(COUNT, device="cuda").to(torch.int16).view(torch.bfloat16)
    codes, decoded = torch.empty_like(values, dtype=torch.float8_e4m3fn), torch.empty(COUNT, device="cuda")
    assert round_trip[(COUNT // BLOCK,)](values, codes, decoded, BLOCK).metadata.arch == "sm80"
    expected = values.clamp(-448, 448).to(codes.dtype).float()
    for result in (codes.float(), decoded):
        torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def in_a_child(check, folder, *path):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    variables |= {"TRITON_CACHE_DIR": str(folder), "PYTHONPATH": os.pathsep.join([*map(str, path), *sys.path])}
    subprocess.run([sys.executable, __file__, check.__name__], env=variables, check=True)


def test_a_refused_kernel_compiles_and_newer_gpus_keep_their_instruction(tmp_path):
    in_a_child(compiles, tmp_path)


@pytest.mark.gpu
@pytest.mark.compiler
def test_every_bf16_value_rounds_as_the_hardware_does(tmp_path):
    in_a_child(rounds_as_the_hardware_does, tmp_path, Path(__file__).parents[1] / "as_sm80")


if __name__ == "__main__":
    globals()[sys.argv[1]]()
