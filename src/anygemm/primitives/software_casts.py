"""Give E4M3 casts to other projects' Triton kernels on GPUs before SM89, where Triton refuses the type.

A kernel's loads, stores and bit casts of it only move bytes. So the type is admitted, and each cast by value becomes a
call of our own conversion. This rests on Triton's unstable interfaces, as `releases` does.
"""

import functools
from collections.abc import Callable
from typing import Any

import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions
from triton.compiler.code_generator import CodeGenerator

from anygemm.primitives.fp8 import decode_fp8, encode_fp8

_FIRST_NATIVE = 89


@functools.cache
def install() -> None:
    """It lasts as long as the process, and changes no kernel that compiled without it."""
    build = CodeGenerator.__init__

    @functools.wraps(build)
    def build_with_casts(generator: Any, *args: Any, **kwargs: Any) -> None:
        build(generator, *args, **kwargs)
        arch = int(generator.builder.options.arch.removeprefix("sm"))
        if arch < _FIRST_NATIVE:
            generator.semantic.cast = functools.partial(_cast, generator, generator.semantic.cast, tl.constexpr(arch))

    CodeGenerator.__init__ = build_with_casts
    CUDAOptions.supported_fp8_dtypes += (tl.float8e4nv.name,)


def _cast(
    generator: Any, stock: Callable[..., Any], arch: Any, values: Any, dtype: Any, fp_downcast_rounding: Any = None
) -> Any:
    is_decoded, is_encoded = values.dtype.is_fp8e4nv(), dtype.scalar.is_fp8e4nv()
    if is_decoded == is_encoded:
        return stock(values, dtype, fp_downcast_rounding)
    bitcast = generator.semantic.bitcast
    if is_decoded:
        return stock(generator.call_JitFunction(decode_fp8, [bitcast(values, tl.uint8), arch], {}), dtype)
    if fp_downcast_rounding not in (None, "rtne"):
        raise ValueError(f"before SM{_FIRST_NATIVE}, a cast to E4M3 rounds only to the nearest code")
    return bitcast(generator.call_JitFunction(encode_fp8, [stock(values, tl.float32), arch], {}), tl.float8e4nv)
