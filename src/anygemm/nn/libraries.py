"""Teach other libraries about frozen layers, once a process has one. Nothing changes for models without any."""

import functools

import torch

from anygemm.nn import adapters, pretrained
from anygemm.nn.distributed import guard_collectives
from anygemm.nn.loading import guard_plain_linears


def guard_libraries() -> None:
    """In those that are imported, and in the others when they build a module."""
    guard_plain_linears()
    guard_collectives()
    pretrained.wrap_imported()
    _watch_new_modules()


@functools.cache
def _watch_new_modules() -> None:
    torch.nn.modules.module.register_module_module_registration_hook(_on_new_child)


def _on_new_child(parent: torch.nn.Module, name: str, _: object) -> None:
    if not torch.compiler.is_dynamo_compiling():  # A slice of a ModuleList registers modules.
        pretrained.wrap_imported()
        if name in ("base_layer", "original_module"):
            adapters.wrap_adapter(parent)
