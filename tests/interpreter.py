"""Our kernels are many small steps, on which Triton's interpreter spends half its time for nothing."""

import dataclasses

from anygemm.runtime.backends import is_interpreting


def hasten_interpreter(monkeypatch):
    if not is_interpreting():
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder, patch_language = interpreter.interpreter_builder, interpreter._patch_lang

    def patch_unless_patched(function):
        return patch_language(function) if any(tl.core.is_builtin(module.load) for module in (tl, tl.core)) else None

    # It patches the language again at every device function, and works out overflow checks that it then drops.
    monkeypatch.setattr(interpreter, "_patch_lang", patch_unless_patched)
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))
