"""What `anygemm quantize` and `save_pretrained` write, through the engine's own config, layers and weight loaders."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import tiny_models
from anygemm.export.schemes import MXFP4, block_fp8
from anygemm.export.selection import select
from anygemm.export.source import open_source
from anygemm.export.writing import write_checkpoint
from servers import no_gpu, ranks
from servers.ranks import DEVICE, HAS_GPU, PACKAGE, engine

FP8 = block_fp8(128)
# In a process of its own, as `register` lasts. NVFP4 leaves the linears that engines fuse, whose global scales differ.
SAVE = """
import sys, torch, anygemm, tiny_models
from anygemm.engines.transformers import register
register()
nvfp4 = {"weight_dtype": torch.float4_e2m1fn_x2, "scale_dtype": torch.float8_e4m3fn}
fused = ["[qkv]_proj", "gate_proj", "up_proj", "q_a_proj", "kv_a_proj_with_mqa"]
for family in sys.argv[2:]:
    for name, skip, options in (("rows", [], {"block": (1, None)}), ("nvfp4", fused, nvfp4)):
        model = anygemm.nn.convert(tiny_models.build(family), skip=["lm_head", *skip], **options)
        model.save_pretrained(f"{sys.argv[1]}/{family} {name}")
"""
SAVED_FAMILIES = ["qwen3_moe", "mixtral", "deepseek_v3"]


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("engine")
    with pytest.MonkeyPatch.context() as patch:
        variables = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", f"{PACKAGE.upper()}_HOST_IP": "127.0.0.1"}
        for name, value in (variables | {f"{PACKAGE.upper()}_CACHE_ROOT": scratch}).items():
            patch.setenv(name, str(value))
        if not HAS_GPU:
            no_gpu.pretend(patch)
        engine("distributed").init_distributed_environment(1, 0, (scratch / "store").as_uri(), 0, backend="gloo")
        yield
        engine("distributed").destroy_model_parallel()
        engine("distributed").destroy_distributed_environment()


def loaded(folder):
    """The parameters as the checkpoint filled them, before any kernel rearranges them."""
    stated = json.loads((folder / "config.json").read_text())
    config = ranks.configure(SimpleNamespace(folder=folder, config=stated))
    with ranks.as_rank(config, 0), engine("utils.torch_utils").set_default_torch_dtype(torch.bfloat16), DEVICE:
        model = engine("model_executor.model_loader.utils").initialize_model(config)
        for parameter in model.parameters():
            parameter.data.flatten().view(torch.uint8).fill_(255)
        engine("model_executor.model_loader").get_model_loader(config.load_config).load_weights(
            model, config.model_config
        )
    return {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}


def as_bytes(tensor):
    return tensor.contiguous().view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    ("family", "scheme", "skip", "changes"),
    [
        *((family, scheme, [], {}) for family in tiny_models.MOE for scheme in (FP8, MXFP4)),
        *(("qwen3_moe", scheme, ["layers.0.mlp", "layers.1.*.k_proj"], {}) for scheme in (FP8, MXFP4)),
        ("granitemoe", FP8, ["layers.0"], {}),
        ("llama", block_fp8(64), [], {"hidden_size": 192, "num_attention_heads": 3, "num_key_value_heads": 1}),
    ],
    ids=lambda value: getattr(value, "label", value if isinstance(value, str) else str(len(value))),
)
def test_the_engine_holds_every_tensor_as_it_was_written(tmp_path, family, scheme, skip, changes):
    tiny_models.build(family, **changes).save_pretrained(tmp_path / "source")
    source = open_source(str(tmp_path / "source"))
    write_checkpoint(source, select(source, [scheme], skip), tmp_path / "target", torch.device("cpu"))
    if family.startswith("granite") and hasattr(
        engine("model_executor.models.granitemoe").GraniteMoeModel, "_load_weights"
    ):
        with pytest.raises(KeyError, match="experts"):  # Older releases know its experts by other names.
            loaded(tmp_path / "target")
        return
    assert_held(tmp_path / "target")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    pytest.importorskip("transformers", minversion="5.27")
    folder, path = tmp_path_factory.mktemp("saved"), [str(Path(tiny_models.__file__).parent), *sys.path]
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(path)}
    subprocess.run([sys.executable, "-c", SAVE, folder, *SAVED_FAMILIES], env=variables, check=True)
    return folder


@pytest.mark.parametrize("form", ["rows", "nvfp4"])
@pytest.mark.parametrize("family", SAVED_FAMILIES)
def test_the_engine_holds_a_converted_model_as_it_was_saved(saved, family, form):
    assert_held(saved / f"{family} {form}")


def assert_held(folder):
    written, held = load_file(folder / "model.safetensors"), loaded(folder)
    divisors = [[each.flatten() for name, each in side.items() if "weight_global" in name] for side in (written, held)]
    assert len({frozenset(value.item() for each in side for value in each) for side in divisors}) == 1
    held = {name: each for name, each in held.items() if "input_global" not in name}  # Weight-only NVFP4 has none.
    floats = {name for name, each in written.items() if each.dtype == torch.bfloat16 or name.endswith(".gate.weight")}
    quantised = {name for name, each in written.items() if name not in floats and each.ndim > 1}  # Routers may be FP32.
    assert quantised
    held_bytes = [(each.dtype, as_bytes(each)) for each in held.values() if each.ndim > 1]
    for name, tensor in written.items():
        if tensor.ndim > 1 and (name in quantised or "proj" in name or "linear" in name):
            assert any(dtype == tensor.dtype and as_bytes(tensor) in whole for dtype, whole in held_bytes), name
    assert [name for name, each in held.items() if each.ndim > 1 and each.float().isnan().any()] == []
    one_byte = [sum(each.numel() for each in side.values() if each.itemsize == 1) for side in (written, held)]
    assert one_byte[0] == one_byte[1]
