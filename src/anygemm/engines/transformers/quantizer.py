"""Our entry in transformers' registry of quantisers. It leaves a model just as `anygemm.nn.convert` would."""

import functools
from typing import Any

import torch
from torch.nn import Module, Parameter
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING

from anygemm.core.dtypes import FLOAT_DTYPES, FP8, UE8M0
from anygemm.core.errors import ArgumentError
from anygemm.engines.transformers import saving
from anygemm.engines.transformers.names import Stored, find_stored, load_conversions
from anygemm.engines.transformers.statements import stated_block
from anygemm.export.schemes import MXFP4, Scheme, without_remark
from anygemm.nn import pretrained, stacked
from anygemm.nn.conversion import adopt, find_obstacles
from anygemm.nn.frozen import SUFFIX, WEIGHT, freeze, thaw
from anygemm.nn.libraries import guard_libraries
from anygemm.runtime.operation import logger

_FLOATS = ("BF16", "F16", "F32")


@functools.cache
def register() -> None:
    """transformers' own decorators refuse a method that is taken. Its entries stay behind ours, for other formats."""
    for method in ("fp8", "compressed-tensors"):
        AUTO_QUANTIZATION_CONFIG_MAPPING[method] = _ConfigReader(AUTO_QUANTIZATION_CONFIG_MAPPING[method])
        AUTO_QUANTIZER_MAPPING[method] = functools.partial(_choose, AUTO_QUANTIZER_MAPPING[method])
    pretrained.quantised_savers.append(saving.quantised_twin)
    guard_libraries()


class _ConfigReader:
    def __init__(self, stock: Any) -> None:
        self._stock = stock

    def from_dict(self, values: dict[str, Any]) -> Any:
        config = self._stock.from_dict(without_remark(values))
        config._anygemm_block = stated_block(values)  # transformers' record drops fields that tell formats apart.
        return config


def _choose(stock: Any, config: Any, pre_quantized: bool = True, **options: Any) -> Any:
    block = vars(config).pop("_anygemm_block", None)
    if block is None or not pre_quantized:
        return stock(config, pre_quantized=pre_quantized, **options)
    return Quantizer(config, block)


class Quantizer(HfQuantizer):  # type: ignore[misc]
    """The files' headers say which layers are quantised, as the lists in configs are often incomplete."""

    is_trainable = is_compileable = True
    serialized_names = {WEIGHT: [WEIGHT, WEIGHT + SUFFIX]}  # noqa: RUF012 - transformers' attribute.

    def __init__(self, config: Any, block: tuple[int, int]) -> None:
        super().__init__(config, pre_quantized=True)
        self._fp8 = Scheme(FP8, block)
        self._stored: dict[str, Stored] = {}  # By the parameter's name.
        self._to_thaw: dict[str, torch.dtype] = {}

    def is_serializable(self) -> bool:
        return True

    def update_weight_conversions(self, conversions: list[Any], model: Any) -> list[Any]:
        updated: list[Any] = super().update_weight_conversions(load_conversions(conversions, model), model)
        return updated

    def get_new_dtype(self, converter: Any, stored: Any, dtype: torch.dtype | None) -> torch.dtype | None:
        """Codes and exponents come as they are. Floats take their parameter's type."""
        is_float = stored.dtype in FLOAT_DTYPES if torch.is_tensor(stored) else stored.get_dtype() in _FLOATS
        return dtype if is_float else None

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        if getattr(model.config, "distributed_config", None):
            raise ArgumentError("anygemm's layers do not load under transformers' parallel plans. Use device_map")
        self._stored = find_stored(model, checkpoint_files, self._fp8)
        owners = {key: model.get_submodule(key.rpartition(".")[0]) for key in self._stored}
        schemes = {owner: self._stored[key].scheme for key, owner in owners.items()}
        obstacles = self._find_obstacles(model, owners)
        frozen = {}
        for key, owner in owners.items():
            name, (scheme, scale_dtype) = key.rpartition(".")[2], self._stored[key]
            weight = getattr(owner, name)
            data, scales = freeze(weight, scheme.block, scheme.dtype)
            frozen[weight] = data, Parameter(scales.to(scale_dtype), requires_grad=False)
            for placeholder in frozen[weight]:  # An offloaded one stays, and would be filled with random floats.
                placeholder._is_hf_initialized = True  # type: ignore[attr-defined]
            if owner in obstacles:
                owner.register_parameter(name, data)
                owner.register_parameter(name + SUFFIX, frozen[weight][1])
                self._to_thaw[key] = weight.dtype
        adopt(model, {owner: scheme.block for owner, scheme in schemes.items() if owner not in obstacles}, frozen)
        for obstacle in dict.fromkeys(filter(None, obstacles.values())):
            keys = [key for key, owner in owners.items() if obstacles.get(owner) == obstacle]
            logger.warning(
                "from_pretrained: %d weights, such as %s, are dequantised, as %s.", len(keys), keys[0], obstacle
            )

    def _find_obstacles(self, model: Any, owners: dict[str, Module]) -> dict[Module, str]:
        if getattr(self.quantization_config, "dequantize", False):
            return dict.fromkeys(owners.values(), "")
        obstacles = {}
        for key, owner in owners.items():
            path = key.rpartition(".")[0]
            if stacked.holds_experts(path, owner):
                if any(self._stored.get(f"{path}.{name}") != self._stored[key] for name in stacked.projections(owner)):
                    obstacles[owner] = "the projections of these experts differ in format"
                elif getattr(owner, "is_transposed", False):
                    obstacles[owner] = "these experts are stored transposed"
            elif not isinstance(owner, torch.nn.Linear):
                obstacles[owner] = "they belong to no linear layer"
        layers = [owner for owner in dict.fromkeys(owners.values()) if owner not in obstacles]
        return obstacles | find_obstacles(model, layers, trainable=False)

    def postprocess_model(self, model: Any, **_: Any) -> Any:
        for key, (scheme, _dtype) in self._stored.items():
            path, _dot, name = key.rpartition(".")
            owner = model.get_submodule(path)
            data, scales = _settle(getattr(owner, name), getattr(owner, name + SUFFIX), scheme)
            if key in self._to_thaw:
                if data.is_meta:
                    raise ArgumentError(f"{key} has to be dequantised, so device_map cannot offload it")
                values = thaw(data, scales.view(UE8M0) if scheme == MXFP4 else scales, self._to_thaw[key])
                owner.register_parameter(name, Parameter(values))
                delattr(owner, name + SUFFIX)
        self.remove_quantization_config(model)
        vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
        return model.eval()


def _settle(data: Parameter, scales: Parameter, scheme: Scheme) -> tuple[Parameter, Parameter]:
    """Give a loaded pair the types that our layers hold. transformers also marks FP8 as needing a gradient."""
    data.requires_grad = scales.requires_grad = False
    if scales.is_meta:  # Offloaded tensors are cast to these types as they come.
        return data, scales
    if scheme == MXFP4:
        data.data, scales.data = data.data.view(torch.uint8), scales.data.view(torch.uint8)
    elif scales.dtype not in FLOAT_DTYPES:
        scales.data = scales.data.view(UE8M0).float()
    return data, scales
