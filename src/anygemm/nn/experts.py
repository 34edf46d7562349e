"""`Experts`: transformers' stacked experts on `anygemm.moe`."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module, Parameter
from typing_extensions import Self

from anygemm.core.activations import Activation
from anygemm.core.dtypes import FLOAT_DTYPES
from anygemm.core.errors import ArgumentError
from anygemm.experts.layer import moe
from anygemm.nn.autograd import needs_gradient
from anygemm.nn.checkpoints import check_stack, restore_axes
from anygemm.nn.converted import Converted
from anygemm.nn.frozen import SCALES, SUFFIX, WEIGHT, Change, explicit_scales, freeze, widen, without_casts
from anygemm.nn.libraries import guard_libraries
from anygemm.nn.pairing import MissingHalf, Pairing, half_loaded
from anygemm.nn.recomputation import unseen
from anygemm.nn.routed import routed_experts
from anygemm.nn.stacked import BIAS, as_multiplied, find_activation, is_interleaved, projections, thaw_for


class Experts(Converted):
    """What `convert` makes of a layer's experts. They remain an instance of their own class too.

    `gate_up_proj` is [experts, 2I, H] and `down_proj` is [experts, H, I]. Frozen, each has its scales under its name
    and `_scale_inv`, and they load and move as a `Linear`'s do. A call is one `anygemm.moe` if the weights are frozen
    and no gradient is needed, and otherwise `routed_experts`.

    With no gate, the first is `up_proj`. Biases stay in floating point. A class that holds its float weights
    transposed, as gpt-oss's does, goes on doing so, but its frozen ones have the shapes above.
    """

    _activation: Activation
    _pairings: dict[str, Pairing]

    @property
    def _weight_names(self) -> tuple[str, ...]:
        return projections(self)

    def forward(self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor) -> Any:
        x, ids, weights, names = hidden_states, top_k_index, top_k_weights, projections(self)
        w13, w2 = self._operand(names[0]), self._operand(names[1])
        options: dict[str, Any] = {"activation": self._activation, "interleaved": is_interleaved(self)}
        biases = [self._tensor(name + BIAS) for name in names] if self.has_bias else (None, None)
        options["w13_bias"], options["w2_bias"] = biases
        if not (isinstance(w13, tuple) and isinstance(w2, tuple)) or needs_gradient(x, weights, *w13, *w2, *biases):
            return routed_experts(x, w13, w2, ids, weights, **options)
        with unseen():
            return moe(x, w13, w2, ids, weights, **options)

    def train(self, mode: bool = True) -> Self:
        self._settle()  # For a compiled model, whose forward pass sees only what was settled before it.
        return super().train(mode)

    def extra_repr(self) -> str:
        return self._describe_format()

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle could not find a class that is made at run time."""
        self._settle()
        return _blank, (self._PLAIN,), self.__getstate__()  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._track_frozen()

    @staticmethod
    def adopt(module: Any, block: tuple[int, int], frozen: Mapping[Any, tuple[Parameter, Parameter]]) -> None:
        """Convert a module in which `find_obstacle` finds none. `frozen` has the pairs of the weights to freeze."""
        if not isinstance(module, Experts):
            module._activation = find_activation(module)
            module.__class__ = _subclass(type(module))  # type: ignore[arg-type]
        module.block, module._pairings, module._float_dtype = block, {}, module.down_proj.dtype
        for name in projections(module):
            weight, scales = frozen.get(getattr(module, name), (getattr(module, name), None))
            module.register_parameter(name, weight)
            module.register_parameter(name + SUFFIX, scales)
            if scales is not None:
                module._pairings[name] = Pairing()
                module._pairings[name].is_blank = weight.is_meta
        module._track_frozen()

    def _operand(self, name: str) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        """A projection as a call takes it: [experts, N, K] in floating point, or a whole pair."""
        weight, scales = self._tensor(name), self._tensor(name + SUFFIX)
        if scales is None:
            return as_multiplied(self, weight)
        if missing := self._pairings[name].find_missing(weight, scales, is_call=True):
            raise half_loaded(name + missing.removeprefix(WEIGHT))
        return weight, explicit_scales(weight, scales, self.block)

    def _held(self, name: str) -> tuple[torch.Tensor, torch.Tensor]:
        return getattr(self, name), getattr(self, name + SUFFIX)

    def _track_frozen(self, resample: bool = False) -> None:
        for name, pairing in self._pairings.items():
            pairing.stamp(*self._held(name), resample)
            guard_libraries()

    def _settle(self) -> None:
        for name, pairing in self._pairings.items():
            pairing.settle(*self._held(name))

    def _find_missing(self, name: str) -> str | None:
        missing = self._pairings[name].find_missing(*self._held(name))
        return missing and name + missing.removeprefix(WEIGHT)

    def _check_whole(self, prefix: str = "") -> None:
        for name in self._pairings:
            if missing := self._find_missing(name):
                raise half_loaded(missing, prefix)

    def _apply(self, fn: Change, recurse: bool = True) -> Self:
        weights, scales = ([getattr(self, name + end) for name in self._pairings] for end in ("", SUFFIX))
        was_meta = any(tensor.is_meta for tensor in weights + scales)
        self._settle()
        super()._apply(without_casts(fn, weights, scales), recurse)  # type: ignore[no-untyped-call]
        self._follow_cast(fn)
        self._track_frozen(resample=was_meta)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for missing in filter(None, map(self._find_missing, self._pairings)):
            destination[prefix + missing] = MissingHalf.of(getattr(self, missing), missing, prefix)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        entries = {key: entry for key, entry in state_dict.items() if not isinstance(entry, MissingHalf)}
        try:
            for name in self._weight_names:
                self._fit_entries(entries, prefix + name, name)
        except ArgumentError as error:
            arguments[-1].append(str(error))
            return
        self._settle()
        super()._load_from_state_dict(entries, prefix, *arguments)
        for name, pairing in self._pairings.items():
            halves = zip((WEIGHT, SCALES), (name, name + SUFFIX), self._held(name), strict=True)
            loaded = [half for half, key, tensor in halves if prefix + key in entries and not tensor.is_meta]
            pairing.record_load(loaded, *self._held(name))

    def _fit_entries(self, entries: dict[str, Any], key: str, name: str) -> None:
        """Check a checkpoint's weight and scales, and bring them into the form in which the layer holds them."""
        held = getattr(self, name)
        restore_axes(entries, key + SUFFIX, (held if self._is_frozen else as_multiplied(self, held)).shape)
        weight, scales = entries.pop(key, None), entries.pop(key + SUFFIX, None)
        check_stack(key, weight, scales, self, held)
        if not self._is_frozen:
            weight, scales = weight if scales is None else thaw_for(self, weight, scales, held.dtype), None
        elif weight is not None and weight.dtype in FLOAT_DTYPES:
            weight, scales = freeze(as_multiplied(self, weight), self.block, self._weight_dtype, self._scale_dtype)
        else:
            weight = weight if weight is None else weight.view(held.dtype)
            dtype = getattr(self, name + SUFFIX).dtype
            if scales is not None:
                scales = widen(scales) if dtype.is_floating_point else scales.view(dtype)
        entries |= {key + end: each for end, each in (("", weight), (SUFFIX, scales)) if each is not None}


@functools.cache
def _subclass(plain: type[Module]) -> type[Experts]:
    """transformers finds experts by their class, as when it initialises them."""
    return type("Experts", (Experts, plain), {"_PLAIN": plain, "__module__": __name__})


def _blank(plain: Any) -> Experts:
    return object.__new__(_subclass(plain))
