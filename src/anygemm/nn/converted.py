"""What `Linear` and `Experts` share: weights that are floats, or frozen beside their scales."""

import contextlib
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch.nn import Module, Parameter

from anygemm.core.dtypes import FLOAT_DTYPES, FP4, FP4_DTYPES, FP8
from anygemm.nn.frozen import SUFFIX, Change, explicit_scales, spell_block
from anygemm.nn.stacked import thaw_for


class Converted(Module):
    """A module whose products are block-scaled. A subclass also derives from the class that it stands in for."""

    _PLAIN: ClassVar[type[Module]]

    block: tuple[int, int]
    _scale_dtype: torch.dtype | None = None  # With which float weights are frozen, as `convert` takes it.
    _float_dtype = torch.float32  # That frozen weights would have, after the casts that they were spared.

    @property
    def _weight_names(self) -> tuple[str, ...]:
        """Their scales' names end in `SUFFIX`."""
        raise NotImplementedError

    @property
    def _is_frozen(self) -> bool:
        return getattr(self, self._weight_names[0] + SUFFIX) is not None

    @property
    def _weight_dtype(self) -> torch.dtype:
        """As `convert` takes it."""
        return FP4 if getattr(self, self._weight_names[0]).dtype in FP4_DTYPES else FP8

    def _check_whole(self, prefix: str = "") -> None:
        """Raise if a weight was loaded without its scales, or the reverse."""
        raise NotImplementedError

    def _tensor(self, name: str) -> Any:
        """`getattr`, which reaches a parameter only after a lookup has failed, and so takes a microsecond."""
        parameters = self._parameters
        is_plain = name in parameters and not hasattr(type(self), name)  # A subclass's property comes first.
        return parameters[name] if is_plain else getattr(self, name)

    def _pair(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        weight = getattr(self, name)
        return weight, explicit_scales(weight, getattr(self, name + SUFFIX), self.block)

    def _describe_format(self) -> str:
        text = f"block={spell_block(self.block)}, trainable={not self._is_frozen}"
        text += f", weight_dtype={FP4}" * (self._weight_dtype == FP4)
        return text + f", scale_dtype={self._scale_dtype}" * (self._scale_dtype is not None)

    def _follow_cast(self, change: Change) -> None:
        if (dtype := change(torch.empty(0, dtype=self._float_dtype, device="cpu")).dtype) in FLOAT_DTYPES:
            self._float_dtype = dtype

    def _make_plain(self) -> None:
        """Become the class that was converted again, with the values of the frozen weights."""
        self._check_whole()
        weights = {name: thaw_for(self, *self._pair(name), self._float_dtype) for name in self._weight_names}
        for name, weight in weights.items():
            self._parameters[name] = Parameter(weight, requires_grad=False)
            del self._parameters[name + SUFFIX]
        self._become(self._PLAIN)

    def _become(self: Module, kind: type[Module]) -> None:
        self.__class__ = kind
        if "_old_forward" in vars(self):  # The hooks of a `device_map` call the method that they replaced.
            vars(self)["_old_forward"] = kind.forward.__get__(self)

    @contextlib.contextmanager
    def _as_plain(self, keeps_edits: bool = False) -> Iterator[None]:
        """For code that reads the weights' values. With `keeps_edits`, a layer whose values change stays plain."""
        kind, names = type(self), self._weight_names
        frozen = {name: self._parameters[name] for name in self._stored_names()}
        self._make_plain()
        before = {name: getattr(self, name).clone() for name in names if keeps_edits}
        try:
            yield
        finally:
            if all(old.is_meta or torch.equal(getattr(self, name), old) for name, old in before.items()):
                Converted._become(self, kind)
                self._parameters.update(frozen)

    def _stored_names(self) -> list[str]:
        return [name + end for name in self._weight_names for end in ("", SUFFIX)]


def frozen_layers(model: Module) -> dict[str, Converted]:
    """By the prefix of their keys."""
    modules = model.named_modules(remove_duplicate=False)
    return {f"{name}.": each for name, each in modules if isinstance(each, Converted) and each._is_frozen}
