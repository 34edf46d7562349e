"""One weight's tensors in each form but block FP8, and their values in FP64.

compressed-tensors writes its own. ModelOpt is not installed, so its forms and vLLM's are random tensors in their names.
"""

import math

import torch

from fp4 import UE8M0, fp4_values
from oracle import FP8, exact_values

ROUTERS = [f"model.layers.{index}.mlp.gate" for index in range(3)]
FP8_METHOD = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": ROUTERS}
PRESETS = {  # With the format in which each is saved.
    "channel": ("FP8_DYNAMIC", "float-quantized"),
    "compressed static": ("FP8", "float-quantized"),
    "compressed nvfp4": ("NVFP4", "nvfp4-pack-quantized"),
    "compressed nvfp4a16": ("NVFP4A16", "nvfp4-pack-quantized"),
    "compressed mxfp4": ("MXFP4A16", "mxfp4-pack-quantized"),
    "compressed mxfp8": ("MXFP8", "mxfp8-quantized"),
}
ALGORITHMS = {
    "modelopt static": "FP8",
    "modelopt channel": "FP8_PER_CHANNEL_PER_TOKEN",
    "modelopt nvfp4": "NVFP4",
    "modelopt nvfp4a16": "W4A16_NVFP4",
    "modelopt mxfp8": "MXFP8",
}
FORMS = ("tensor", "static", *PRESETS, *ALGORITHMS)
WITHOUT_EXPERTS = "modelopt channel"  # The engine has none in this form, so they stay in BF16.
INPUT_SCALE = 2.0**-5


def _scheme(form):
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(PRESETS[form][0], ["Linear"])


def quantization_config(form):
    if form in ALGORITHMS:
        ignored = ["lm_head", "*mlp.gate", *["*.experts*"] * (form == WITHOUT_EXPERTS)]
        return {"quant_method": "modelopt", "quant_algo": ALGORITHMS[form], "ignore": ignored}
    if form in PRESETS:
        header = {"quant_method": "compressed-tensors", "format": PRESETS[form][1]}
        groups = {"group_0": _scheme(form).model_dump(mode="json")}
        return header | {"ignore": ["lm_head", "re:.*mlp.gate$"], "config_groups": groups}
    return FP8_METHOD | {"activation_scheme": "static" if form == "static" else "dynamic"}


def write(form, n, k, generator):
    """Weights differ in size, and so in the scale that each has as a whole."""
    size = (0.5 + torch.rand((), generator=generator)) / k**0.5
    tensors = (_compressed if form in PRESETS else _random)(form, n, k, size, generator)
    return tensors | ({"input_scale": torch.tensor(INPUT_SCALE)} if "static" in form else {})


def exact(tensors):
    data, scales = tensors.get("weight_packed", tensors.get("weight")), tensors["weight_scale"]
    scales = scales.view(UE8M0) if scales.dtype == torch.uint8 else scales
    if data.dtype == FP8:
        scales = scales.float().reshape(len(scales) if scales.ndim else 1, -1)
        return exact_values((data, scales), (len(data) // len(scales), data.shape[1] // scales.shape[1]))
    values = fp4_values((data, scales), (1, 2 * data.shape[1] // scales.shape[1]))
    return values * tensors.get("weight_scale_2", 1) / tensors.get("weight_global_scale", 1)


def _compressed(form, n, k, size, generator):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, weight = _scheme(form), torch.randn(n, k, generator=generator) * size
    tensors, arguments = {"weight": weight}, scheme.weights
    if "nvfp4" in form:
        tensors["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    blocks = weight.view(1, -1) if arguments.strategy == "tensor" else weight.view(n, -1, arguments.group_size or k)
    bounds = blocks.amin(-1), blocks.amax(-1)
    tensors["weight_scale"], _ = calculate_qparams(*bounds, arguments, tensors.get("weight_global_scale"))
    with torch.compiler.set_stance("force_eager"):
        tensors = BaseCompressor.get_value_from_registry(PRESETS[form][1]).compress(tensors, scheme)
    assert (exact(tensors) - weight).norm() < 0.2 * weight.norm()
    return tensors | ({"input_global_scale": torch.ones(1)} if form == "compressed nvfp4" else {})


def _random(form, n, k, size, generator):
    if "nvfp4" in form:
        return {
            "weight": torch.randint(256, (n, k // 2), generator=generator, dtype=torch.uint8),
            "weight_scale": (64 + 128 * torch.rand(n, k // 16, generator=generator)).to(FP8),
            "weight_scale_2": size / 384,
            "input_scale": torch.tensor(1.0),
        }
    data = (torch.randn(n, k, generator=generator) * 64).clamp(-448, 448).to(FP8)
    if "mxfp8" in form:
        middle = 127 + round(math.log2(size / 64))
        scales = torch.randint(middle - 1, middle + 2, (n, k // 32), generator=generator, dtype=torch.uint8)
    else:
        scales = size / 64 * (0.5 + torch.rand(n, generator=generator) if "channel" in form else 1)
    return {"weight": data, "weight_scale": scales}
