"""Whether a frozen weight and its scales belong together, however they were written."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from anygemm.core.errors import ArgumentError
from anygemm.nn.frozen import LAYER, SCALES, WEIGHT

# A tensor's `__dict__` stands for its identity. The tensor itself would keep offloaded memory alive, an id may be
# reused, and `swap_tensors` refuses a tensor that has a weak reference.
_Stamp = tuple[dict[str, Any], int]
_METADATA = {"__get__", "__hash__", "__len__", "dim", "element_size", "is_floating_point", "nelement", "numel", "size"}


class Pairing:
    """Notices that only one of the two was replaced or written, from their identities and version counters.

    It reads no values, so it never waits for a GPU.

    Attributes:
        missing: The name of the one that had yet to follow the other, when they were last stamped.
        is_blank: They hold initial values, so new scales cannot be an edit of the weight.
    """

    missing: str | None = None
    is_blank = False
    _stamps: tuple[_Stamp, _Stamp] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy has other tensors."""
        return {"missing": self.missing, "is_blank": self.is_blank}

    def stamp(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        """Start from these tensors, which hold what the last ones held."""
        if not is_dynamo_compiling():
            self._stamps = (
                (vars(weight), 0 if weight.is_inference() else weight._version),
                (vars(scales), 0 if scales.is_inference() else scales._version),
            )

    def find_missing(self, weight: torch.Tensor, scales: torch.Tensor) -> str | None:
        if is_dynamo_compiling() or self._stamps is None:  # A trace has no identities or version counters.
            return self.missing
        (weight_identity, weight_version), (scales_identity, scales_version) = self._stamps
        scales_replaced = vars(scales) is not scales_identity
        new_weight = vars(weight) is not weight_identity or (
            not weight.is_inference() and weight._version != weight_version
        )
        new_scales = scales_replaced or (not scales.is_inference() and scales._version != scales_version)
        if not (new_weight or new_scales):
            return self.missing
        if self.missing is not None:
            if new_weight == new_scales or new_weight != (self.missing == WEIGHT):
                return self.missing  # If both are new, they may just have been moved.
        elif not new_scales:
            return SCALES
        elif not new_weight:
            return WEIGHT if scales_replaced or self.is_blank else None
        elif self.is_blank and _was_read(weight) != _was_read(scales):
            return SCALES if _was_read(weight) else WEIGHT
        self.missing, self.is_blank = None, False
        self.stamp(weight, scales)
        return None

    def settle(self, weight: torch.Tensor, scales: torch.Tensor) -> None:
        """Bring `missing` up to date."""
        self.missing = self.find_missing(weight, scales)
        self.stamp(weight, scales)

    def record_load(self, names: Collection[str], weight: torch.Tensor, scales: torch.Tensor) -> None:
        if len(names) == 2 or self.missing in names:
            self.missing, self.is_blank = None, False
        elif names:
            self.missing = SCALES if WEIGHT in names else WEIGHT
        self.stamp(weight, scales)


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
    given = WEIGHT if missing == SCALES else SCALES
    return ArgumentError(
        f"{LAYER}: {prefix}{given} was loaded without {prefix}{missing}, so the layer is half loaded. Load the shard "
        "that has it, or give load_state_dict both, or a float weight to quantise."
    )


def _was_read(tensor: torch.Tensor) -> bool:
    """`from_pretrained` marks what a checkpoint held, and replaces the rest with uninitialised memory."""
    return hasattr(tensor, "_is_hf_initialized")
