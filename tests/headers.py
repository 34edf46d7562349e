"""Checkpoints with real safetensors headers, and holes in the files where the weights would be."""

import json
import math

from configs import save

_BITS = {"F4": 4, "U8": 8, "I8": 8, "F8_E4M3": 8, "F8_E5M2": 8, "F8_E8M0": 8, "BF16": 16, "F16": 16, "I64": 64}
CONFIG = {"model_type": "novel", "num_hidden_layers": 2, "num_attention_heads": 8, "num_experts_per_tok": 2}
HIDDEN = 512


def floats(n, k):
    return {"weight": ("BF16", n, k)}


def size_of(tensors):
    return sum(math.prod(shape) * _BITS.get(dtype, 32) // 8 for dtype, *shape in tensors.values())


def write_safetensors(path, tensors):
    """`tensors` maps each name to its type, followed by its shape."""
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, *shape) in tensors.items():
        start, end = end, end + size_of({name: (dtype, *shape)})
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def modules(shapes, store=floats, parent=""):
    """The tensors of these (N, K) matrices, each stored as `store` says."""
    return {f"{parent}{name}.{part}": each for name, shape in shapes.items() for part, each in store(*shape).items()}


def attention(store=floats):
    shapes = {"q_proj": (512, HIDDEN), "k_proj": (128, HIDDEN), "v_proj": (128, HIDDEN), "o_proj": (HIDDEN, 512)}
    return modules(shapes, store, "self_attn.")


def experts(store=floats):
    """Four of them, named as Mixtral's."""
    shapes = {"w1": (768, HIDDEN), "w3": (768, HIDDEN), "w2": (HIDDEN, 768)}
    each = {f"experts.{index}.{name}": shape for index in range(4) for name, shape in shapes.items()}
    return modules(each, store, "block_sparse_moe.") | modules({"block_sparse_moe.gate": (4, HIDDEN)})


def stacked(*layers):
    """A whole model with these decoder layers."""
    tensors = modules({"model.embed_tokens": (1000, HIDDEN), "lm_head": (1000, HIDDEN)})
    for index, layer in enumerate(layers):
        tensors |= {f"model.layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return tensors


def checkpoint(folder, tensors, **config):
    write_safetensors(folder / "model.safetensors", tensors)
    return save(folder, CONFIG | config)
