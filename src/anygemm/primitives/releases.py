"""Everything that rests on Triton's unstable interfaces, and every difference between its releases."""

import os
from typing import Any

import triton
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.compiler import GPUTarget

from anygemm.core.device import Device

VERSION: str = triton.__version__
IS_TESTED = VERSION.split(".")[:2] in (["3", "6"], ["3", "7"], ["3", "8"], ["3", "9"])

HIDDEN_POINTERS = 2  # Triton appends two scratch pointers to every kernel's parameters.
MULTIPLE_OF_16 = ("tt.divisibility", 16)


def compiler_identity() -> object:
    """What decides the machine code, besides our own source."""
    assemblers = [os.environ.get(name) for name in ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH")]
    return VERSION, assemblers, sorted(get_cache_invalidating_env_vars().items())


def compile_kernel(
    function: Any,
    signature: dict[str, Any],
    constants: dict[Any, Any],
    attributes: dict[Any, Any],
    options: dict[str, Any],
    tensor_maps: list[str],
    device: Device,
) -> tuple[dict[str, Any], str, bytes]:
    """Run Triton's stages one by one and return its metadata, the PTX if any, and the machine code.

    `triton.compile` would do this through Triton's cache, which raises when it is full, read-only or corrupt.
    """
    from triton.compiler.compiler import ASTSource, make_backend

    if function.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource as ASTSource  # noqa: F811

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
    outputs = {}
    for name, stage in stages.items():
        module = stage(module, metadata)
        if name == "ptx" and tensor_maps:
            module = _declare_tensor_maps(module, tensor_maps)
        outputs[name] = module
    return metadata, outputs.get("ptx", ""), module


def _declare_tensor_maps(ptx: str, symbols: list[str]) -> str:
    """Append 128-byte parameters, which the kernel names in inline PTX. Triton's own descriptors cannot go there."""
    end = ptx.index(")", ptx.index(".entry"))
    declarations = "".join(f",\n\t.param .align 64 .b8 {symbol}[128]" for symbol in symbols)
    return f"{ptx[:end].rstrip()}{declarations}\n{ptx[end:]}"
