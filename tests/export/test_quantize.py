"""`anygemm quantize` on files. tests/hugging_face and tests/servers give its results to the real loaders."""

import fnmatch
import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import anygemm
from anygemm.cli import app
from anygemm.export import target, writing
from anygemm.models.checkpoint import read_checkpoint
from anygemm.models.sources import hub
from fp4 import fp4_values
from gradients import randn, relative_error
from oracle import FP8, exact_values, same_bits

LAYER, EXPERT = "model.layers.0", "model.layers.0.mlp.experts.1"


def model(hidden=256, keys=128, stacked=False, dtype=torch.bfloat16):
    shapes = {"model.embed_tokens": (128, hidden), "lm_head": (128, hidden), "model.norm": (hidden,)}
    shapes |= {f"{LAYER}.self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"}
    shapes |= {f"{LAYER}.mlp.gate": (128, hidden), f"{LAYER}.input_layernorm": (hidden,)}
    tensors = {
        f"{name}.weight": randn(*shape, seed=seed, dtype=dtype) for seed, (name, shape) in enumerate(shapes.items())
    }
    w13, w2 = randn(2, 256, hidden, dtype=dtype), randn(2, hidden, 128, dtype=dtype)
    if stacked:
        return tensors | {f"{LAYER}.mlp.experts.gate_up_proj": w13, f"{LAYER}.mlp.experts.down_proj": w2}
    parts = {"gate": w13[:, :128], "up": w13[:, 128:], "down": w2}
    return tensors | {
        f"{LAYER}.mlp.experts.{e}.{n}_proj.weight": w[e].clone() for n, w in parts.items() for e in (0, 1)
    }


def write(tensors, folder="in", shards=1, **config):
    folder, hidden = Path(folder), tensors["model.norm.weight"].shape[0]
    folder.mkdir()
    sizes = {"hidden_size": hidden, "num_hidden_layers": 1, "num_attention_heads": 2, "num_experts": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"} | sizes | config))
    (folder / "tokenizer.json").write_text("{}")
    files = (
        [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)] if shards > 1 else ["model.safetensors"]
    )
    homes = {name: files[number % shards] for number, name in enumerate(tensors)}
    for file in files:
        save_file({name: tensors[name] for name in homes if homes[name] == file}, folder / file)
    if shards > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return tensors


def read(folder="out"):
    return {name: each for file in Path(folder).glob("*.safetensors") for name, each in load_file(file).items()}


def stated():
    return json.loads(Path("out/config.json").read_text())["quantization_config"]


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.fixture
def quantize(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    command = ["quantize", "--device", "cpu"]
    return lambda words="in out": CliRunner().invoke(app, command + words.split(), catch_exceptions=False)


@pytest.fixture
def refuses(quantize):
    def check(message, words="in out"):
        before, result = snapshot(), quantize(words)
        assert (result.exit_code, message in result.output) == (1, True), result.output
        assert snapshot() == before

    return check


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_projections_become_block_fp8_and_the_rest_keeps_its_bits(quantize, dtype):
    source = write(model(dtype=dtype))
    output, written = quantize().output, read()
    errors = json.loads(Path("out/weight_errors.json").read_text())
    for name, weight in source.items():
        if "_proj" not in name:
            assert same_bits(written.pop(name), weight)
            continue
        pair = written.pop(name), written.pop(f"{name}_scale_inv")
        assert all(map(same_bits, pair, anygemm.quantize(weight, (128, 128))))
        if "experts" not in name:
            assert errors[name.removesuffix(".weight")] == pytest.approx(
                relative_error(exact_values(pair, (128, 128)), weight), rel=1e-4
            )
    assert written == {}
    assert {"lm_head", f"{LAYER}.mlp.gate"} <= set(stated()["modules_to_not_convert"])
    assert "79.9% of 492,032 parameters" in output
    assert f"at most {max(errors.values()):.2%}" in output
    assert {each.storage.label for each in read_checkpoint("out").matrices if "_proj" in each.name} == {
        "FP8 in blocks of 128x128"
    }


def test_mxfp4_takes_the_experts_and_loses_less_than_scales_that_never_clip(quantize):
    source = write(model())
    quantize("in out --format mxfp4")
    written, weight = read(), source[f"{EXPERT}.up_proj.weight"]
    values = fp4_values(
        (
            written[f"{EXPERT}.up_proj.weight_packed"],
            written[f"{EXPERT}.up_proj.weight_scale"].view(torch.float8_e8m0fnu),
        )
    )
    plain = fp4_values(anygemm.quantize(weight, dtype=torch.float4_e2m1fn_x2))
    ours, theirs = ((each - weight.double()).square().view(-1, 32).sum(1) for each in (values, plain))
    assert (ours <= theirs * 1.0001).all()
    assert ours.sum() < theirs.sum()
    assert all(same_bits(written[name], source[name]) for name in source if "experts" not in name)
    labels = {each.name: each.storage.label for each in read_checkpoint("out").matrices}
    assert (labels[f"{LAYER}.mlp.experts.up_proj"], labels[f"{LAYER}.self_attn.q_proj"]) == ("MXFP4", "not quantised")


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_stacking_and_sharding_change_no_bit(quantize, monkeypatch, kind):
    write(model(), "plain")
    write(model(stacked=True), shards=3)
    quantize(f"plain expected --format {kind}")
    monkeypatch.setattr(target, "SHARD_BYTES", 150_000)
    quantize(f"in out --format {kind}")
    written, expected = read(), read("expected")
    assert written.keys() == expected.keys()
    assert all(same_bits(written[name], expected[name]) for name in expected)
    homes = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert homes.keys() == written.keys()
    assert len(set(homes.values())) > 2
    assert all(name in load_file(f"out/{home}") for name, home in homes.items())


@pytest.mark.parametrize(("options", "keys"), [("", 64), ("--skip k_proj", 128)])
def test_projections_that_engines_fuse_are_left_together(quantize, options, keys):
    write(model(keys=keys))
    assert "Left in floating point" in quantize(f"in out {options}").output
    names = {f"{LAYER}.self_attn.{name}_proj" for name in "qkv"}
    assert names <= set(stated()["modules_to_not_convert"])
    assert {read()[f"{name}.weight"].dtype for name in names} == {torch.bfloat16}
    assert read()[f"{LAYER}.self_attn.o_proj.weight"].dtype == FP8


def test_the_block_is_the_largest_that_divides_most_widths(quantize, refuses):
    write(model(hidden=192))
    refuses("128 does not divide", "in out --block 128")
    quantize()
    assert stated()["weight_block_size"] == [64, 64]
    assert read()[f"{EXPERT}.down_proj.weight_scale_inv"].shape == (3, 2)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(Path(name).name.encode())


@pytest.mark.parametrize("has_code", [False, True])
def test_only_what_goes_with_a_model_is_copied_and_through_links(quantize, has_code):
    write(model(), quantization_config=None, **{"auto_map": {"AutoModel": "code.Model"}} if has_code else {})
    kept = ["LICENSE", "1_Pooling/config.json", "vocabulary é.txt", "adapter_config.json", "adapter_model.safetensors"]
    private = ["token", "hf_token.txt", "credentials.json", "train.jsonl", "run_config.json", "wandb/run/notes.md"]
    weights = ["pytorch_model.bin", "model.npz", "optimizer.pkl", "params.json", "state/__0_0.distcp"]
    folders = ["checkpoint-9/optimizer.pt", "checkpoint-9/config.json", ".git/README.md", "._tokenizer.json"]
    touch("templates/tools.jinja", *(f"in/{name}" for name in [*kept, *private, *weights, *folders, "code.py"]))
    shutil.move("in/tokenizer.json", "blob")
    Path("in/tokenizer.json").symlink_to("../blob")
    Path("in/additional_chat_templates").symlink_to("../templates")
    kept += ["additional_chat_templates/tools.jinja", *["code.py"] * has_code]
    Path("out").mkdir()
    output = " ".join(quantize().output.split())
    assert (
        f"Not copied: checkpoint-9, {'code.py, ' * (not has_code)}credentials.json, hf_token.txt, model.npz" in output
    )
    files = {path.relative_to("out").as_posix(): path for path in Path("out").rglob("*") if path.is_file()}
    assert files.keys() == {*kept, "tokenizer.json", "config.json", "model.safetensors", "weight_errors.json"}
    assert all(files[name].read_bytes() == Path(name).name.encode() for name in kept)
    assert not any(path.is_symlink() for path in Path("out").rglob("*"))
    assert files["model.safetensors"].stat().st_mode == files["config.json"].stat().st_mode


def test_a_target_is_judged_by_where_its_path_leads(refuses):
    write(model())
    touch("old/config.json")
    Path("link").symlink_to("in")
    Path("loop").symlink_to("loop")
    refuses("is not empty", "in new/../old")
    refuses("never written to", "in link/out")
    refuses("cannot write", "in loop/out")


def test_a_config_that_names_its_weights(quantize, refuses):
    write(model(), shards=2, transformers_weights="model.safetensors.index.json")
    write(model(), "other", transformers_weights="tuned.safetensors")
    refuses("names tuned.safetensors", "other out")
    assert quantize().exit_code == 0
    assert "transformers_weights" not in Path("out/config.json").read_text()


def test_of_a_repository_that_holds_its_weights_twice_one_set_is_fetched(quantize, monkeypatch):
    def fetch_files(repository, patterns):
        revisions.append(repository.revision)
        Path("commit").mkdir(exist_ok=True)
        for name in {name for pattern in patterns for name in fnmatch.filter(files, pattern)}:
            shutil.copy(Path("in", name), "commit")
        return Path("commit")

    write(model(), shards=2)
    files, revisions = [path.name for path in Path("in").iterdir()] + ["consolidated.safetensors"], []
    touch("in/consolidated.safetensors")
    monkeypatch.setattr(hub, "fetch_files", fetch_files)
    assert quantize("org/name out").exit_code == 0
    assert {path.name for path in Path("commit").iterdir()} == set(files[:-1])
    assert revisions == [None, "commit"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("in in", "is not empty"),
        ("in in/fp8", "never written to"),
        ("in in/config.json", "is not a folder"),
        ("absent out", "absent is not a folder"),
        ("in out --skip nothing", "matches no module"),
        ("in out --skip model", "nothing in in can be stored"),
        ("in out --block 100", "128, 64 or 32"),
        ("in out --block 32 --format mxfp4", "--block is for FP8"),
        ("in out --device cuda:99", "this machine's"),
    ],
)
def test_bad_arguments(refuses, words, message):
    write(model())
    refuses(message, words)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda shard: shard.unlink(), "cannot read"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "cut short"),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda shard: save_file(dict(list(load_file(shard).items())[1:]), shard), "does not hold"),
        (lambda shard: save_file(model(), shard), "is in both"),
        (lambda shard: [each.unlink() for each in shard.parent.glob("*.safetensors")], "no model in safetensors"),
        (lambda shard: Path("in/vocab.json").symlink_to("gone"), "links to one that is gone"),
        (lambda shard: Path("in/config.json").write_text("{"), "is not JSON"),
    ],
)
def test_a_damaged_source(refuses, spoil, message):
    write(model(), shards=2)
    spoil(Path("in/model-00002-of-00002.safetensors"))
    refuses(message)


def test_a_source_that_lacks_layers(refuses):
    write(model(), num_hidden_layers=2, num_key_value_heads=1, num_experts_per_tok=1, moe_intermediate_size=128)
    refuses("hold 1 of the model's 2 layers")


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite(refuses, kind, value):
    tensors = model()
    tensors[f"{EXPERT}.up_proj.weight"][5, 7] = value
    write(tensors)
    refuses(f"{EXPERT}.up_proj.weight holds NaN", f"in new/out --format {kind}")


@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_quantised_source(quantize, refuses, kind):
    write(model())
    quantize(f"in out --format {kind}")
    refuses("is quantised already", "out again")


def test_a_disk_that_is_too_small_or_fills_up(refuses, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    write(model())
    monkeypatch.setattr(writing, "write_json", fail)
    refuses("No space left")
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    refuses("GiB free")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_never_looks_whole_and_leaves_nothing(quantize, refuses, monkeypatch, request, number):
    def interrupt(*_):
        assert list(Path("out").iterdir()) == [Path("out/incomplete")]  # All that a kill would leave.
        assert not list(Path("out").rglob("config.json"))
        refuses("another run is writing")
        signal.raise_signal(number)

    write(model())
    before = snapshot()
    monkeypatch.setattr(writing, "write_json", interrupt)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore SIGINT.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    assert quantize().exit_code == 128 + number
    assert snapshot() == before


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["fp8", "mxfp4"])
def test_a_gpu_writes_what_the_cpu_does(quantize, kind):
    write(model(stacked=True))
    quantize(f"in expected --format {kind}")
    assert "on cuda" in quantize(f"in out --format {kind} --device cuda").output
    written, expected = read(), read("expected")
    assert written.keys() == expected.keys()
    for name, tensor in expected.items():  # Between two scales that lose alike, the order of a sum may decide.
        assert (written[name].view(torch.uint8) != tensor.view(torch.uint8)).float().mean() <= 0.005 * (kind == "mxfp4")
