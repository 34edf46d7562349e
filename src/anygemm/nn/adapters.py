"""Make PEFT's adapters see a frozen layer's values. They read and write `weight`, and would take codes for those.

Plain LoRA on a linear only calls the layer, and so runs on its quantised weight. Merging leaves the layer in floating
point, as an update is mostly smaller than a step of FP8 and would be rounded away.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from anygemm.nn.converted import Converted, frozen_layers


def wrap_adapter(module: Module) -> None:
    """If it is one of PEFT's, wrap the methods of its class."""
    adapter = getattr(sys.modules.get("peft.tuners.tuners_utils"), "BaseTunerLayer", ())
    if isinstance(module, adapter):
        _wrap(type(module))  # type: ignore[arg-type]
    elif isinstance(module, getattr(sys.modules.get("peft.utils.other"), "ModulesToSaveWrapper", ())):
        _wrap_copier(type(module))  # type: ignore[arg-type]


@functools.cache
def _wrap_copier(kind: Any) -> None:
    """For `modules_to_save`, PEFT trains a copy of a module. That of a frozen layer has to be a float one."""
    update = kind.update

    @functools.wraps(update)
    def wrapped(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for layer in set(frozen_layers(wrapper.original_module).values()):
                stack.enter_context(layer._as_plain())
            return update(wrapper, *args, **kwargs)

    kind.update = wrapped


@functools.cache
def _wrap(kind: Any) -> None:
    is_lora = kind is getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)

    def calling(adapter: Any, base: Converted) -> Any:
        return contextlib.nullcontext() if is_lora and not adapter.lora_variant else base._as_plain()

    def merging(_: Any, base: Converted) -> Any:
        base._make_plain()
        return contextlib.nullcontext()

    contexts = {
        "forward": calling,
        "merge": merging,
        "update_layer": lambda _, base: base._as_plain(keeps_edits=True),  # PiSSA and its kin change the base.
        "_move_adapter_to_device_of_base_layer": lambda _, base: base._as_plain(),  # It takes the weight's dtype.
    }
    for name, context in contexts.items():
        if hasattr(kind, name):
            setattr(kind, name, _within(context, getattr(kind, name)))
    if hasattr(kind, "get_param"):  # A wrapper of experts reads its sizes from the parameter.
        kind._get_in_out_features = _within(lambda _, base: base._as_plain(), kind._get_in_out_features)


def _within(context: Callable[[Any, Converted], Any], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapped(adapter: Any, *args: Any, **kwargs: Any) -> Any:
        base = adapter.get_base_layer()
        if not (isinstance(base, Converted) and base._is_frozen):
            return method(adapter, *args, **kwargs)
        with context(adapter, base):
            return method(adapter, *args, **kwargs)

    return wrapped
