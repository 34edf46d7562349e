"""Our entry in transformers' registry of quantisers. It leaves a model just as `anygemm.nn.convert` would."""

import functools
import re
from typing import Any

import torch
from torch.nn import Module, Parameter
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

from anygemm.core.dtypes import FLOAT_DTYPES, FP8, UE8M0
from anygemm.core.errors import ArgumentError
from anygemm.engines.transformers import saving
from anygemm.engines.transformers.names import Stored, find_stored, load_conversions
from anygemm.engines.transformers.row_scales import HIDDEN, Part, hiding, joined_scales, reading
from anygemm.engines.transformers.statements import stated_schemes
from anygemm.export.schemes import MXFP4, MXFP8, NVFP4, STORED_FLOATS, Scheme, without_remark
from anygemm.nn import pretrained, stacked
from anygemm.nn.conversion import adopt, find_obstacles
from anygemm.nn.frozen import SUFFIX, WEIGHT, freeze, thaw, widen
from anygemm.nn.libraries import guard_libraries
from anygemm.runtime.operation import logger

_FROZEN_WITH = {NVFP4: FP8, MXFP8: UE8M0}  # The `scale_dtype` that `convert` takes for each.
# Global scales are read with the others. Tokens get dynamic scales, and the cache stays in floating point.
_NOT_LOADED = (HIDDEN, r"(_scale_2|global_scale|input_scale|activation_scale|\.[kv]_scale)$")


@functools.cache
def register() -> None:
    """transformers' own decorators refuse a method that is taken. Its entries stay behind ours, for other formats."""
    for method in ("fp8", "mxfp8", "compressed-tensors", "modelopt"):
        reader = _ConfigReader(AUTO_QUANTIZATION_CONFIG_MAPPING.get(method, _ModelOptConfig))
        AUTO_QUANTIZATION_CONFIG_MAPPING[method] = reader
        AUTO_QUANTIZER_MAPPING[method] = functools.partial(_choose, AUTO_QUANTIZER_MAPPING.get(method, _refuse))
    pretrained.quantised_savers.append(saving.quantised_twin)
    guard_libraries()


class _ModelOptConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """transformers has no entry for NVIDIA's checkpoints, and would take their codes for values."""

    def __init__(self, **fields: Any) -> None:
        self.__dict__.update(fields)


def _refuse(config: Any, **_: Any) -> None:
    raise ArgumentError(f"anygemm's layers do not hold ModelOpt's {getattr(config, 'quant_algo', None)}")


class _ConfigReader:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def from_dict(self, values: dict[str, Any]) -> Any:
        config = self._stock.from_dict(without_remark(values))
        config._anygemm_statement = dict(values)  # transformers' record drops fields that tell formats apart.
        return config


def _choose(stock: Any, config: Any, pre_quantized: bool = True, **options: Any) -> Any:
    statement = vars(config).pop("_anygemm_statement", {})
    schemes = stated_schemes(statement)
    if schemes is None or not pre_quantized:
        return stock(config, pre_quantized=pre_quantized, **options)
    return Quantizer(config, schemes, is_ours=without_remark(statement) != statement)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """The files' headers say which layers are quantised, as the lists in configs are often incomplete."""

    is_trainable = is_compileable = True
    serialized_names = {WEIGHT: [WEIGHT, WEIGHT + SUFFIX]}  # noqa: RUF012 - transformers' attribute.

    def __init__(self, config: Any, fp8: list[Scheme], is_ours: bool) -> None:
        """In a checkpoint that `is_ours`, all quantised experts are [experts, N, K]. Others may hold the transpose."""
        super().__init__(config, pre_quantized=True)
        self._fp8, self._is_ours = fp8, is_ours
        self._files: list[str] = []
        self._parts: dict[str, list[Part]] = {}
        self._stored: dict[str, Stored] = {}  # By the parameter's name.
        self._to_thaw: dict[str, torch.dtype] = {}

    def is_serializable(self) -> bool:
        return True

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        conversions = load_conversions(conversions, model)
        if self._parts:
            conversions.insert(0, hiding(part.scales for parts in self._parts.values() for part in parts))
        updated: list[Any] = super().update_weight_conversions(conversions, model)
        return updated

    def get_new_dtype(self, converter: Any, stored: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Codes and exponents come as they are. Floats take their parameter's type."""
        is_float = stored.dtype in FLOAT_DTYPES if torch.is_tensor(stored) else stored.get_dtype() in STORED_FLOATS
        return dtype if is_float else None

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ArgumentError("anygemm's layers do not load under transformers' parallel plans. Use device_map")
        self._stored, self._parts = find_stored(model, checkpoint_files, self._fp8)
        self._files = checkpoint_files
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *_NOT_LOADED}
        ours = (f"^{re.escape(key + SUFFIX)}$" for key in self._parts)
        model._keys_to_ignore_on_load_missing = {*(model._keys_to_ignore_on_load_missing or ()), *ours}
        owners = {key: model.get_submodule(key.rpartition(".")[0]) for key in self._stored}
        schemes = {owner: self._stored[key].scheme for key, owner in owners.items()}
        obstacles = self._find_obstacles(model, owners)
        frozen = {}
        for key, owner in owners.items():
            name, (scheme, scale_dtype) = key.rpartition(".")[2], self._stored[key]
            weight = getattr(owner, name)
            data, scales = freeze(self._as_stored(owner, weight), scheme.block, scheme.dtype, _FROZEN_WITH.get(scheme))
            frozen[weight] = data, Parameter(scales.to(scale_dtype), requires_grad=False)
            for placeholder in frozen[weight]:  # An offloaded one stays, and would be filled with random floats.
                placeholder._is_hf_initialized = True  # type: ignore[attr-defined]
            if owner in obstacles:
                owner.register_parameter(name, data)
                owner.register_parameter(name + SUFFIX, frozen[weight][1])
                self._to_thaw[key] = weight.dtype
        adopt(model, {owner: scheme.block for owner, scheme in schemes.items() if owner not in obstacles}, frozen)
        for owner in schemes.keys() - obstacles.keys():
            owner._scale_dtype = _FROZEN_WITH.get(schemes[owner])
        for obstacle in dict.fromkeys(filter(None, obstacles.values())):
            keys = [key for key, owner in owners.items() if obstacles.get(owner) == obstacle]
            logger.warning(
                "from_pretrained: %d weights, such as %s, are dequantised, as %s.", len(keys), keys[0], obstacle
            )

    def _as_stored(self, owner: Module, weight: torch.Tensor) -> torch.Tensor:
        """Between a float weight as its module holds it and as the files do, either way."""
        return stacked.as_multiplied(owner, weight) if self._is_ours else weight

    def _find_obstacles(self, model: Any, owners: dict[str, Module]) -> dict[Module, str]:
        if getattr(self.quantization_config, "dequantize", False):
            return dict.fromkeys(owners.values(), "")
        obstacles = {}
        for key, owner in owners.items():
            path = key.rpartition(".")[0]
            if stacked.holds_experts(path, owner):
                if any(self._stored.get(f"{path}.{name}") != self._stored[key] for name in stacked.projections(owner)):
                    obstacles[owner] = "the projections of these experts differ in format"
                elif getattr(owner, "is_transposed", False) and not self._is_ours:
                    obstacles[owner] = "these experts are stored transposed"
            elif not isinstance(owner, torch.nn.Linear):
                obstacles[owner] = "they belong to no linear layer"
        layers = [owner for owner in dict.fromkeys(owners.values()) if owner not in obstacles]
        return obstacles | find_obstacles(model, layers, trainable=False)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        if self._parts:
            self._read_scales(model)
        for key, (scheme, _dtype) in self._stored.items():
            path, _dot, name = key.rpartition(".")
            owner = model.get_submodule(path)
            data, scales = _settle(getattr(owner, name), getattr(owner, name + SUFFIX), scheme)
            if key in self._to_thaw:
                if data.is_meta:
                    raise ArgumentError(f"{key} has to be dequantised, so device_map cannot offload it")
                values = thaw(data, scales.view(UE8M0) if scheme == MXFP4 else scales, self._to_thaw[key])
                owner.register_parameter(name, Parameter(self._as_stored(owner, values).contiguous()))
                delattr(owner, name + SUFFIX)
        self.remove_quantization_config(model)
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        return model.eval()

    def _read_scales(self, model: Any) -> None:
        model._weight_conversions = [each for each in model._weight_conversions if HIDDEN not in each.target_patterns]
        with reading(self._files) as read:
            for key, parts in self._parts.items():
                path, _, name = key.rpartition(".")
                owner = model.get_submodule(path)
                data, held = getattr(owner, name), getattr(owner, name + SUFFIX)
                if data.is_meta:
                    raise ArgumentError(f"device_map cannot offload {key}, as it is {self._stored[key].scheme.label}")
                values = joined_scales(parts, read).reshape(held.shape).to(data.device).view(held.dtype)
                scales = Parameter(values, requires_grad=False)
                scales._is_hf_initialized = True  # type: ignore[attr-defined]
                owner.register_parameter(name + SUFFIX, scales)


def _settle(data: Parameter, scales: Parameter, scheme: Scheme) -> tuple[Parameter, Parameter]:
    """Give a loaded pair the types that our layers hold. transformers also marks FP8 as needing a gradient."""
    data.requires_grad = scales.requires_grad = False
    if scales.is_meta:  # Offloaded tensors are cast to these types as they come.
        return data, scales
    if scheme == MXFP4:
        data.data, scales.data = data.data.view(torch.uint8), scales.data.view(torch.uint8)
    elif scheme == NVFP4:
        data.data = data.data.view(torch.uint8)
    elif scales.dtype not in FLOAT_DTYPES:
        scales.data = widen(scales.data)
    return data, scales
