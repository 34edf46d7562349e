"""Whether a frozen weight and its scales belong together, however they were written."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from anygemm.core.dtypes import FP8
from anygemm.core.errors import ArgumentError
from anygemm.core.integers import ceil_div
from anygemm.formats.narrow_floats import can_read, to_bits
from anygemm.nn.frozen import LAYER, SCALES, SUFFIX, WEIGHT

# A tensor's `__dict__` stands for its identity. The tensor itself would keep offloaded memory alive, an id may be
# reused, and `swap_tensors` refuses a tensor that has a weak reference.
_Stamp = tuple[dict[str, Any], int]
_SAMPLE_SIDE = 64
_METADATA = {"__get__", "__hash__", "__len__", "dim", "element_size", "is_floating_point", "nelement", "numel", "size"}


class Pairing:
    """Notices that only one of the two was replaced or written, from their identities and version counters.

    Those miss writes through `.data`, and views share a counter, so samples of the values have the last word. They are
    read only before a refusal and until a blank layer's first call, so a loaded layer never waits for a GPU.

    Attributes:
        missing: The name of the one that had yet to follow the other, when they were last stamped.
        is_blank: They hold initial values, so new scales cannot be an edit of the weight.
    """

    missing: str | None = None
    is_blank = False
    _has_run = False
    _rewritten: frozenset[str] = frozenset()  # Written without leaving the layer half loaded; the other may follow.
    _stamps: tuple[_Stamp, _Stamp] | None = None
    _samples: dict[str, torch.Tensor | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors."""
        return {"missing": self.missing, "is_blank": self.is_blank}

    def stamp(self, weight: torch.Tensor, scales: torch.Tensor, resample: bool = False) -> None:
        """Start from these tensors, which hold what the last ones held unless `resample`."""
        if is_dynamo_compiling():
            return
        self._stamps = (
            (vars(weight), 0 if weight.is_inference() else weight._version),
            (vars(scales), 0 if scales.is_inference() else scales._version),
        )
        if resample or self._samples is None:
            self._samples = {WEIGHT: _sample(weight), SCALES: _sample(scales)}

    def find_missing(self, weight: torch.Tensor, scales: torch.Tensor, is_call: bool = False) -> str | None:
        if is_dynamo_compiling() or self._stamps is None:  # A trace has no identities or version counters.
            return self.missing
        (weight_identity, weight_version), (scales_identity, scales_version) = self._stamps
        scales_replaced = vars(scales) is not scales_identity
        new_weight = vars(weight) is not weight_identity or (
            not weight.is_inference() and weight._version != weight_version
        )
        new_scales = scales_replaced or (not scales.is_inference() and scales._version != scales_version)
        if not (new_weight or new_scales or self.missing or self._rewritten or (self.is_blank and not self._has_run)):
            return None
        written = self._rewritten | {name for name, new in ((WEIGHT, new_weight), (SCALES, new_scales)) if new}
        if self.missing is not None:
            came = new_weight != new_scales and new_weight == (self.missing == WEIGHT)  # Both may just have moved.
            if not (came or self.missing in self._changed(weight, scales)):
                return self.missing
        elif len(written) < 2:
            is_edit = SCALES in written and not (scales_replaced or self.is_blank)
            changed = set() if is_edit else self._changed(weight, scales)
            if not changed:
                if all(tensor.is_meta or can_read(tensor) for tensor in (weight, scales)):
                    self._rewritten = frozenset() if is_call else written  # A call shows that loading is over.
                    self._has_run |= is_call
                    self.stamp(weight, scales, resample=is_call)
                return None
            if len(written | changed) < 2 and not (WEIGHT in changed and self._is_initial(weight)):
                return SCALES if WEIGHT in changed else WEIGHT
        elif self.is_blank and _was_read(weight) != _was_read(scales):
            return SCALES if _was_read(weight) else WEIGHT
        self._restart(weight, scales)
        return None

    def _restart(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        """These belong together."""
        self.missing, self.is_blank, self._has_run, self._rewritten = None, False, False, frozenset()
        self.stamp(weight, scales, resample=True)

    def settle(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        """Bring `missing` up to date."""
        self.missing = self.find_missing(weight, scales)
        self.stamp(weight, scales, resample=self.missing is not None)

    def record_load(self, names: Collection[str], weight: torch.Tensor, scales: torch.Tensor) -> None:
        if len({*names, *self._rewritten}) == 2 or self.missing in names:
            self._restart(weight, scales)
        elif names:
            self.missing = SCALES if WEIGHT in names else WEIGHT
        self.stamp(weight, scales)

    def _changed(self, weight: torch.Tensor, scales: torch.Tensor) -> set[str]:
        """Those that can be read, and differ from their samples or have none."""
        samples, changed = self._samples or {}, set()
        for name, tensor in ((WEIGHT, weight), (SCALES, scales)):
            old, new = samples.get(name), _sample(tensor)
            if new is not None and (old is None or not torch.equal(old.cpu(), new.cpu())):
                changed.add(name)
        return changed

    def _is_initial(self, weight: torch.Tensor) -> bool:
        """Whether a blank weight gave way to one drawn like it, as two new layers often have the very same scales."""
        old, new = (self._samples or {}).get(WEIGHT), _sample(weight)
        if not self.is_blank or old is None or new is None or old.shape != new.shape or len(old) < _SAMPLE_SIDE * 4:
            return False
        magnitude = 0x7F if weight.dtype == FP8 else 0x07
        spread, mean = torch.std_mean((old.cpu() & magnitude).float())
        return bool(abs((new.cpu() & magnitude).float().mean() - mean) < 7 * spread / len(old) ** 0.5)


class MissingHalf(torch.Tensor):
    """What a half-loaded layer lacks, in its state dict. Loaders may inspect and fill it, but nothing can save it."""

    _source: tuple[torch.Tensor, str, str]

    @classmethod
    def of(cls, tensor: torch.Tensor, name: str, prefix: str) -> "MissingHalf":
        half = torch.empty_like(tensor, device="meta").as_subclass(cls)
        half._source = tensor, name, prefix
        return half

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        half = next(leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, cls))
        tensor, name, prefix = half._source
        method = getattr(func, "__name__", "")
        if method == "__repr__":
            return f"<{prefix}{name}: not loaded>"
        if method == "copy_" and not isinstance(args[1], cls):
            return func(tensor, *args[1:], **kwargs or {})
        if method not in _METADATA:
            raise half_loaded(name, prefix)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return half if isinstance(result, torch.Tensor) else result  # Such as `.data`.


def half_loaded(missing: str, prefix: str = "") -> ArgumentError:
    given = missing.removesuffix(SUFFIX) if missing.endswith(SUFFIX) else missing + SUFFIX
    return ArgumentError(
        f"{LAYER}: {prefix}{given} was loaded without {prefix}{missing}, so the layer is half loaded. Load the shard "
        "that has it, or give load_state_dict both, or a float weight to quantise."
    )


def _was_read(tensor: torch.Tensor) -> bool:
    """`from_pretrained` marks what a checkpoint held, and replaces the rest with uninitialised memory."""
    return hasattr(tensor, "_is_hf_initialized")


def _sample(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy of the bytes on a coarse grid. It stays on the device, so taking it waits for nothing."""
    if not can_read(tensor):
        return None
    grid = tuple(slice(None, None, ceil_div(length, _SAMPLE_SIDE) or 1) for length in tensor.shape)
    points = to_bits(tensor.detach())[grid]
    return points.new_empty(points.shape).copy_(points).flatten().view(torch.uint8)
