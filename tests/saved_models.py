"""Reading and changing the folders that transformers saves."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import anygemm


def load(folder, **options):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


def values(layer, name):
    return anygemm.dequantize((getattr(layer, name), getattr(layer, f"{name}_scale_inv")), torch.bfloat16).cpu()


def experts_of(model):
    return next(each for name, each in model.model.layers[1].named_modules() if name.endswith(".experts"))
