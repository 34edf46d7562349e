"""Which of the checkpoints that transformers knows as `fp8` or `compressed-tensors` our layers hold."""

from typing import Any

from anygemm.export.schemes import MXFP4

_SIDES = [1 << power for power in range(8)]
_USUAL_BLOCK = (128, 128)


def stated_block(config: dict[str, Any]) -> tuple[int, int] | None:
    """The block of a checkpoint's FP8 weights, if all that it quantises is block FP8 or MXFP4."""
    if config.get("quant_method") == "fp8":
        is_ours = config.get("activation_scheme", "dynamic") == "dynamic" and not config.get("modules_to_convert")
        return _block(config.get("weight_block_size")) if is_ours and not config.get("moe_quant_algo") else None
    if any(config.get(extra) for extra in ("kv_cache_scheme", "transform_config", "sparsity_config")):
        return None
    groups = list((config.get("config_groups") or {}).values())
    if not groups or config.get("quantization_status", "").split(" ")[0] != "compressed":
        return None
    blocks = {_group_block(group) for group in groups}
    fp8 = blocks - {MXFP4.block}
    return next(iter(fp8), _USUAL_BLOCK) if None not in blocks and len(fp8) < 2 else None


def _group_block(group: Any) -> tuple[int, int] | None:
    if not isinstance(group, dict):
        return None
    weights, inputs = group.get("weights") or {}, group.get("input_activations")
    if weights.get("type") != "float" or (inputs and inputs.get("dynamic") is not True):
        return None
    if (weights.get("num_bits"), weights.get("strategy"), weights.get("group_size")) == (4, "group", MXFP4.block[1]):
        return MXFP4.block
    return _block(weights.get("block_structure")) if weights.get("num_bits") == 8 else None


def _block(value: Any) -> tuple[int, int] | None:
    is_block = isinstance(value, (list, tuple)) and len(value) == 2 and all(side in _SIDES for side in value)
    return (int(value[0]), int(value[1])) if is_block else None
