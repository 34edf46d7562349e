"""Let transformers see a format that ModelOpt states only in `hf_quant_config.json`."""

from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils import cached_file

from anygemm.models.config import read_config

_NAME = "hf_quant_config.json"
_HUB_OPTIONS = ("cache_dir", "force_download", "proxies", "token", "local_files_only", "revision", "subfolder")
_get_config_dict = PreTrainedConfig.get_config_dict.__func__


def register() -> None:
    PreTrainedConfig.get_config_dict = classmethod(_with_stated_format)


def _with_stated_format(cls: type, /, pretrained_model_name_or_path: Any, **kwargs: Any) -> Any:
    options = {name: kwargs[name] for name in _HUB_OPTIONS if name in kwargs}
    config, rest = _get_config_dict(cls, pretrained_model_name_or_path, **kwargs)
    stated = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}
    is_known = kwargs.get("gguf_file") or stated.keys() & {"quant_method", "load_in_4bit", "load_in_8bit"}
    if config and not is_known and (algorithm := _read_algorithm(str(pretrained_model_name_or_path), options)):
        config["quantization_config"] = {"quant_method": "modelopt", "quant_algo": algorithm}
    return config, rest


def _read_algorithm(name: str, options: dict[str, Any]) -> str:
    """It is empty if only the cache is quantised."""
    folder = str(Path(name).parent) if Path(name).is_file() else name
    misses = ("missing_entries", "connection_errors", "gated_repo")
    path = cached_file(folder, _NAME, **options, **{f"_raise_exceptions_for_{miss}": False for miss in misses})
    if path is None:
        return ""
    file = read_config(Path(path))
    return file.section("quantization").word("quant_algo") or file.word("quant_algo")
