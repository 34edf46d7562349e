"""Everything that rests on Triton's unstable interfaces, and every difference between its releases.

Those interfaces are imported at their use, so that a release without them can fall back to its own launcher.
"""

import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import triton

from anygemm.core.device import Device
from anygemm.primitives.sass import keep_ffma_operands

VERSION: str = triton.__version__
IS_TESTED = VERSION.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"], ["3", "9"])

HIDDEN_POINTERS = 2  # Triton appends two scratch pointers to every kernel's parameters.
SHARED_SYMBOL = "block_memory"
MULTIPLE_OF_16 = ("tt.divisibility", 16)


class PtxExtension(NamedTuple):
    """What is added to the PTX of a kernel that manages its own warps and shared memory."""

    warps: int  # The CTA's total. Warps beyond those that Triton knows of may use only scalars, not its tensors.
    tensor_maps: list[str]  # The names of TMA descriptors, which become 128-byte parameters after all others.


def compiler_identity() -> object:
    """What decides the machine code, besides our own source."""
    from triton._C.libtriton import get_cache_invalidating_env_vars

    assemblers = [os.environ.get(name) for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")]
    return VERSION, assemblers, sorted(get_cache_invalidating_env_vars().items())


def compile_kernel(
    function: Any,
    signature: dict[str, Any],
    constants: dict[Any, Any],
    attributes: dict[Any, Any],
    options: dict[str, Any],
    extension: PtxExtension | None,
    device: Device,
    lock: Callable[[str], AbstractContextManager[object]],
) -> tuple[dict[str, Any], str, bytes]:
    """Run Triton's stages one by one and return its metadata, the PTX if any, and the machine code.

    `triton.compile` would do this through Triton's cache, which raises when it is full, read-only or corrupt.
    Each part of the compiler runs under `lock(part)`, so threads form a pipeline and no two are in the same part.
    """
    with lock("front end"):
        from triton._C.libtriton import ir
        from triton.backends.compiler import GPUTarget
        from triton.compiler.compiler import ASTSource, make_backend

        if function.is_gluon():
            from triton.experimental.gluon._runtime import GluonASTSource as ASTSource

        source = ASTSource(function, signature, constants, attributes)
        target = GPUTarget("cuda" if device.kind == "nvidia" else "hip", device.arch, device.warp_size)
        backend = make_backend(target)
        parsed = backend.parse_options(options)
        stages: dict[str, Any] = {}
        backend.add_stages(stages, parsed, source.language)
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        module = source.make_ir(
            target, parsed, backend.get_codegen_implementation(parsed), backend.get_module_map(), context
        )
    metadata = {"target": target, **vars(parsed)}
    outputs: dict[str, Any] = {}
    for name, stage in stages.items():
        with lock("assembler" if name == "cubin" else "passes"):
            module = stage(module, metadata)
        if name == "ptx" and extension:
            module = _fix_tensor_map_strides(_extend(module, extension))
        if name == "cubin" and ".e4m3.e4m3" in outputs["ptx"] and extension and _ptx_version(outputs["ptx"]) >= (8, 8):
            module = keep_ffma_operands(module)
        outputs[name] = module
    return metadata, outputs.get("ptx", ""), module


def _extend(ptx: str, extension: PtxExtension) -> str:
    """Edit the PTX, which is a stable interface, unlike Gluon's TMA descriptors and warp specialisation."""
    start = ptx.index(".visible .entry")
    end = ptx.index(")", start)
    maps = "".join(f",\n\t.param .align 64 .b8 {symbol}[128]" for symbol in extension.tensor_maps)
    body, found = re.subn(r"\.reqntid \d+", f".reqntid {32 * extension.warps}", ptx[end:])
    if found != 1:
        raise ValueError("the PTX does not state its block size as expected")
    return f"{ptx[:start]}.extern .shared .align 1024 .b8 {SHARED_SYMBOL}[];\n{ptx[start:end].rstrip()}{maps}\n{body}"


def _ptx_version(ptx: str) -> tuple[int, ...]:
    """Triton writes the newest that its ptxas takes: 8.7 for ptxas 12.8, and 8.8 for 12.9."""
    return tuple(map(int, re.findall(r"^\.version (\d+)\.(\d+)", ptx, re.MULTILINE)[0]))


def _fix_tensor_map_strides(ptx: str) -> str:
    """Up to PTX 8.5, ptxas takes a tensor map's new stride in units of 16 bytes, contrary to the PTX manual."""
    if _ptx_version(ptx) > (8, 5):
        return ptx
    replacement = r"{ .reg .b64 units; shr.u64 units, \2, 4; \1units; }"
    return re.sub(
        r"((?:@\w+\s+)?tensormap\.replace\.tile\.global_stride\S* \[[^\]]+\], \d, )([^;]+);", replacement, ptx
    )


def parameter_sizes(ptx: str) -> list[int]:
    """The bytes of each of a kernel's parameters. Drivers before CUDA 12.4 cannot tell them."""
    start = ptx.index(".visible .entry")
    declared = re.findall(r"\.param .*?\.[bfsu](\d+) [^\n\[]*(?:\[(\d+)\])?", ptx[start : ptx.index(")", start)])
    return [int(bits) // 8 * int(count or 1) for bits, count in declared]
