"""A model's tensors, from transformers' own class for it, built on the meta device. No checkpoint's code runs."""

import contextlib
import os
import re
import warnings
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor
from typing import Any

import torch

from anygemm.core.errors import ArgumentError
from anygemm.core.processes import run_in_processes
from anygemm.models.config import MAX_EXPERTS, MAX_LAYERS, Config
from anygemm.models.modules import Tensor
from anygemm.runtime.backends import is_installed

Built = tuple[dict[str, Tensor], dict[str, Any]]  # The tensors, and the text config with transformers' defaults.

# Some classes fetch kernels from the Hub as they are built. transformers reads these as it is imported.
_ISOLATION = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "CUDA_VISIBLE_DEVICES": "", "HF_HUB_VERBOSITY": "error"}
_LOADS_CODE = re.compile(r"auto_map|implementation|quantization|compression_config")
_LIMITS = {re.compile(r"(layers?|depth|blocks)$"): MAX_LAYERS, re.compile(r"experts$"): MAX_EXPERTS}
# Types that transformers knows by another name.
_SAME_SHAPES = {"mimo": "qwen2", "minimax_m3": "minimax_m3_vl_text"}


class NotBuiltError(ArgumentError):
    """transformers is missing, or has no model for this config."""


def build_on_meta(config: Config) -> Built:
    if not is_installed("transformers"):
        raise NotBuiltError("transformers is not installed. Install anygemm[models]")
    try:
        with contextlib.closing(run_in_processes(_build_in_isolation, [(sanitised(config),)], 1)) as jobs:
            (job,) = jobs
            return job.result()
    except BrokenExecutor as error:
        raise NotBuiltError("transformers crashed while building it, perhaps out of memory. Check its sizes") from error


def sanitised(config: Config) -> dict[str, Any]:
    """Without the keys that make transformers load code. Refuses counts that would take minutes to build."""
    values = {}
    for key, value in config.values.items():
        for pattern, most in _LIMITS.items():
            if pattern.search(key) and type(value) in (int, float) and value > most:
                raise config.fault(key, f"be at most {most}")
        if not _LOADS_CODE.search(key):
            is_nested = key.endswith("config") and isinstance(value, dict)
            values[key] = sanitised(config.section(key)) if is_nested else value
    return values


def _build_in_isolation(values: Mapping[str, Any]) -> Built:
    os.environ.update(_ISOLATION, TRANSFORMERS_VERBOSITY="error")
    warnings.simplefilter("ignore")
    return build(values)


def build(values: Mapping[str, Any]) -> Built:
    """The tensors are named as `save_pretrained` names them, which is how ignore lists know them."""
    import transformers

    subject = f"transformers {transformers.__version__}"
    try:
        from transformers.core_model_loading import revert_weight_conversion

        model = _model(transformers, dict(values))
        if model is not None:
            saved = revert_weight_conversion(model, dict(model.named_parameters()))
            tensors = {name: Tensor(tuple(tensor.shape)) for name, tensor in saved.items()}
            return tensors, model.config.get_text_config().to_dict()
    except Exception as error:  # noqa: BLE001 - a model's constructor raises anything.
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        raise NotBuiltError(f"{subject} cannot build it ({cause}). Correct the config, or upgrade that") from None
    raise NotBuiltError(f"{subject} has no such language model, and a checkpoint's own code is never run. Upgrade it")


def _model(transformers: Any, values: dict[str, Any]) -> Any:
    """None if transformers has no class for it."""
    given = str(values.pop("model_type", ""))
    kind = _SAME_SHAPES.get(given, given)
    if kind not in transformers.CONFIG_MAPPING:
        named = getattr(transformers, str(next(iter(values.get("architectures") or ()), "")), None)
        if not hasattr(named, "config_class"):
            return None
        kind = named.config_class.model_type  # type: ignore[union-attr]
    config_class = transformers.CONFIG_MAPPING[kind]
    is_text_only = "hidden_size" in values and not any(key in values for key in config_class.sub_configs)
    if is_text_only and "text_config" in config_class.sub_configs:  # Or the class would ignore its sizes.
        values = {"text_config": values}
    config = config_class.from_dict(values)
    for classes in (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if config_class in classes:
            with torch.device("meta"):
                return classes[config_class](config)
    return None
