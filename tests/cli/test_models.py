"""`doctor --model` and `warmup`."""

import re
from functools import partial

import pytest
import torch
from rich.console import Console

import anygemm
import configs
from anygemm.cli import terminal, warmup
from anygemm.core import settings
from anygemm.core.device import TARGETS
from anygemm.models.planning import kernels_of
from anygemm.runtime import compiler
from configs import QWEN3_30B, V4_PRO, V32, save
from planning import empty, pair, plan

SMALL = {"model_type": "qwen3", "hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 2}

NVFP4_EXPERTS = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}}
INT4_EXPERTS = {"quantization_config": {"config_groups": {"W4A16": ["re:.*experts"], "FP8_DYNAMIC": ["qkv_proj"]}}}


def lines(result):
    return [re.sub(r" {2,}", " | ", line.strip()) for line in result.output.splitlines()]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    return tmp_path / "cache"


def test_doctor_gives_each_layers_shape_and_back_end(run, tmp_path):
    save(tmp_path, V32)
    result = run("doctor --model . --tp 8 --ep 8 --target sm90 --target SM_80")
    assert re.findall(r"refuse DeepGEMM's GEMMs on (\w+)", result.output) == ["A100"]
    plug_in = "anygemm's plug-in"
    for gemms, indexer in (("hopper", "hopper | anygemm as DeepGEMM"), ("ampere", "portable | nothing")):
        assert f"q_b | (3072, 1536) | FP8 128x128 | {gemms} | {plug_in}" in lines(result)
        assert f"indexer | 64 heads of 128, top 2048 | {indexer}" in lines(result)
        assert f"experts | 32 x (4096, 7168) (7168, 2048), top 8 of 256 | FP8 128x128 | {gemms} | {plug_in}" in lines(
            result
        )


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        (V32, "--target sm90 --target sm80", "no engine starts this model on A100, as their sparse attention needs"),
        (configs.GLM_5, "--target sm86 --target sm89", "no engine starts this model on A10, L40S, as"),
        (
            V4_PRO | {"architectures": ["DeepseekV41ForCausalLM"]},
            "--target sm80 --target sm86",
            "no engine starts this model on A10, as",
        ),
        (
            configs.V3,
            "--target sm100 --tp 32 --ep 32",
            "ends inside the scale blocks of MLP down: lower --tp",
        ),
    ],
)
def test_doctor_fails_where_no_engine_starts(run, tmp_path, config, options, words):
    save(tmp_path, config)
    result = run(f"doctor --model . {options}")
    assert (result.exit_code, words in result.output) == (1, True), result.output
    assert "Every layer runs through anygemm's native interface." in result.output
    assert "Every layer has a back end" not in result.output


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (V32, "--target sm90 --target sm100 --target sm120 --target gfx942"),
        (V32 | {"architectures": ["DeepseekV32ForCausalLM"]}, "--target sm80"),
        (configs.GLM_5 | {"architectures": ["GlmMoeDsaForCausalLM"]}, "--target sm86 --target sm89"),
        (configs.V3, "--target sm80 --tp 16"),
        (configs.without(configs.V3, "quantization_config"), "--target sm90 --tp 32"),
    ],
)
def test_doctor_passes_what_engines_start(run, tmp_path, config, options):
    save(tmp_path, config)
    result = run(f"doctor --model . {options}")
    assert (result.exit_code, "This split ends" in result.output) == (0, False), result.output
    assert result.output.endswith("Every layer has a back end.\n")


def test_doctor_says_that_v4_has_never_been_served_before_hopper(run, tmp_path):
    save(tmp_path, V4_PRO | {"architectures": ["DeepseekV4ForCausalLM"]})
    result = run("doctor --model . --target sm89 --target sm90")
    assert (result.exit_code, "On L40S, only this model's layers have been tested" in result.output) == (0, True)


def test_doctor_passes_a_shared_expert_that_an_engine_pads(run, tmp_path):
    save(tmp_path, V4_PRO)
    result = run("doctor --model . --target sm100 --tp 16 --ep 16")
    assert (result.exit_code, "scale blocks of shared expert down." in result.output) == (0, True), result.output


@pytest.mark.parametrize("target", ["sm80", "sm90"])
def test_doctor_passes_a_split_that_only_the_plug_in_loads(run, tmp_path, target):
    save(tmp_path, configs.V3)
    result = run(f"doctor --model . --target {target} --tp 32 --ep 32")
    assert (result.exit_code, "MLP down, shared expert down. vLLM loads" in result.output) == (0, True)
    assert "The plug-in takes 30 linear and 2 MoE layers." in lines(result)


def test_doctor_says_why_the_plug_in_leaves_a_layer(run, tmp_path):
    save(tmp_path, QWEN3_30B | {"hidden_act": "relu"})
    result = run("doctor --model . --target sm90 --target sm100 --tp 4 --ep 2")
    assert "vLLM keeps experts: the activation is relu." in lines(result)
    assert "vLLM keeps qkv, attention output, experts: the plug-in does not take them on B200." in lines(result)
    assert "vLLM does not have this split" in result.output


def test_doctor_gives_each_format_with_its_layers(run, tmp_path):
    save(tmp_path, QWEN3_30B | {"quantization_config": configs.FP8 | {"modules_to_not_convert": ["o_proj"]}})
    result = run("doctor --model . --target sm90")
    assert lines(result)[2:5] == [
        "dense weights: FP8 in blocks of 128x128: qkv",
        "not quantised: attention output",
        "experts: | FP8 in blocks of 128x128",
    ]
    assert "attention output | (2048, 4096) | BF16 | hopper, once quantised | cuBLAS" in lines(result)
    assert "An engine keeps unquantised weights on its own kernels" in result.output


def test_doctor_plans_for_the_cpu_where_there_is_no_gpu(run, tmp_path):
    save(tmp_path, QWEN3_30B)
    result = run("doctor --model config.json --tp 8")
    assert result.exit_code == 0
    assert "experts | 128 x (192, 2048) (2048, 96), top 8 of 128 | FP8 32x128, FP8 128x32 | reference" in lines(result)
    assert "add --target" in result.output
    assert "This split ends inside the scale blocks of experts. vLLM loads" in result.output


@pytest.mark.parametrize(("strict", "verdict"), [(False, "portable, on a slow path"), (True, "none: strict mode")])
def test_doctor_tells_of_a_slow_path(run, tmp_path, strict, verdict):
    save(tmp_path, QWEN3_30B)
    with anygemm.override(strict=strict):
        result = run("doctor --model . --tp 16 --target sm90")
    assert result.exit_code == strict
    assert f"FP8 16x128, FP8 128x16 | {verdict}" in "\n".join(lines(result))
    assert "experts: scale blocks of 16 along K are too fine" in result.output


def test_doctor_finds_a_back_end_for_mxfp4_experts(run, tmp_path):
    save(tmp_path, V4_PRO)
    result = run("doctor --model . --tp 8 --target sm90")
    assert result.exit_code == 0
    assert "experts | 384 x (768, 7168) (7168, 384), top 6 of 384 | MXFP4 1x32 | hopper | anygemm's plug-in" in lines(
        result
    )


@pytest.mark.parametrize(("target", "backend"), [("sm90", "hopper |"), ("sm120", "portable |")])
def test_doctor_tells_what_runs_nvfp4(run, tmp_path, target, backend):
    save(tmp_path, QWEN3_30B | NVFP4_EXPERTS)
    result = run(f"doctor --model . --target {target}")
    assert (result.exit_code, f"| NVFP4 1x16 | {backend}" in "".join(lines(result))) == (0, True)


def test_doctor_names_what_moe_lacks(run, tmp_path):
    save(tmp_path, QWEN3_30B | {"hidden_act": "mish"})
    result = run("doctor --model . --target sm90")
    assert (result.exit_code, "| hopper, GEMMs only" in "".join(lines(result))) == (0, True)
    assert "experts: anygemm.moe does not have the activation mish." in result.output


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--target sm90", "take 29.0 GiB a rank, and fit: 50.0 of 79 GiB are left."),
        ("--target sm86", "take 29.0 GiB a rank, and do not fit in 22 GiB. They fit with --tp 2."),
        ("--target sm120", "and leave no room for a KV cache in 31 GiB. They fit with --tp 2."),
        ("--target sm86 --tp 2", "take 14.5 GiB a rank, and fit"),
        ("--target sm90 --memory 0.5", "No --tp alone makes them fit."),
        ("", "take 29.0 GiB a rank.\n"),
    ],
)
def test_doctor_tells_whether_the_weights_fit(run, tmp_path, options, words):
    save(tmp_path, QWEN3_30B | {"num_hidden_layers": 48})
    result = run(f"doctor --model . {options}")
    assert (result.exit_code, words in result.output) == (0, True), result.output
    assert "parameters: | 30.5 billion, from the config" in lines(result)


@pytest.mark.parametrize(
    ("target", "words", "status"),
    [("sm86", "They fit with --tp 32.", 0), ("sm89", "No engine starts with --tp 32, where they would fit.", 1)],
)
def test_doctor_advises_no_split_that_it_would_fail(run, tmp_path, target, words, status):
    save(tmp_path, configs.V3 | {"num_hidden_layers": 61})
    command = f"doctor --model . --target {target} --memory 24"
    assert words in run(f"{command} --tp 8").output
    assert run(f"{command} --tp 32").exit_code == status


def test_doctor_fails_on_integer_experts(run, tmp_path):
    stated = INT4_EXPERTS["quantization_config"] | {"quant_method": "compressed-tensors"}
    save(tmp_path, QWEN3_30B | {"quantization_config": stated})
    result = run("doctor --model . --target sm90")
    assert result.exit_code == 1
    assert "of 128 | INT4 | none: INT4 is not supported | Humming (Marlin in 0.26)" in "".join(lines(result))
    assert result.output.endswith("cannot run this model's experts\n")


def test_doctor_says_what_vllm_needs_to_find_the_format(run, tmp_path):
    save(tmp_path, QWEN3_30B | {"quantization_config": None})
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    output = " ".join(run("doctor --model . --target sm90").output.split())
    assert "FP8 per tensor hopper not loaded The plug-in takes no layer. vLLM finds no quantisation method" in output
    assert '"producer": {"name": "modelopt"} in hf_quant_config.json' in output


def test_doctor_fails_on_another_kind_of_fp8(run, tmp_path):
    save(tmp_path, QWEN3_30B | {"quantization_config": configs.FP8 | {"fmt": "e5m2"}})
    result = run("doctor --model . --target sm90")
    assert (result.exit_code, "none: FP8 as E5M2 is not supported" in result.output) == (1, True), result.output


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("doctor --tp 2", "need --model"),
        ("doctor --model . --tp 3", "--tp 3 --ep 1 is impossible for this model: 32 attention heads"),
        ("doctor --model ./org/name", "cannot read org/name"),
        ("doctor --model . --memory nan", "--memory to be a number above 0"),
        ("doctor --model . --target sm75", "--target to be one of sm80"),
        ("warmup --model . --ep 3 --target sm90", "128 experts do not divide"),
        ("warmup --model . --target gfx942", "on AMD, Triton compiles each kernel at first use"),
        ("warmup --model .", "there is no GPU, so name one with --target"),
    ],
)
def test_a_bad_request_is_named(run, tmp_path, cache, command, words):
    save(tmp_path, QWEN3_30B)
    result = run(command)
    assert (result.exit_code, words in result.output, cache.exists()) == (1, True, False), result.output


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("ANYGEMM_CACHE_DIR", "config.json/cache", "cannot write the cache"),
        ("ANYGEMM_BACKEND", "reference", "it has no kernels"),
        ("TRITON_INTERPRET", "1", "the interpreter compiles nothing"),
    ],
)
def test_warmup_refuses_to_work_in_vain(run, tmp_path, cache, monkeypatch, variable, value, words):
    save(tmp_path, QWEN3_30B)
    monkeypatch.setenv(variable, value)
    result = run("warmup --model . --target sm90")
    assert (result.exit_code, words in result.output) == (1, True), result.output


def test_warmup_has_nothing_to_do_for_another_format(run, tmp_path, cache):
    save(tmp_path, QWEN3_30B | {"quantization_config": {"quant_method": "gptq"}})
    result = run("warmup --model . --target sm90")
    assert result.exit_code == 1
    assert "No kernels for qkv: GPTQ is not supported." in result.output


def test_warmup_leaves_kernels_that_another_process_finds(run, tmp_path, cache, monkeypatch):
    """Every layer that has kernels gets one small one in place of its own."""
    save(tmp_path, QWEN3_30B | INT4_EXPERTS)
    monkeypatch.setattr(warmup, "serving_calls", lambda *_: [partial(anygemm.quantize, empty(4, 128))])
    result = run("warmup --model . --target sm90")
    assert result.exit_code == 0, result.output
    assert "No kernels for experts: INT4 is not supported." in result.output
    assert f"1 kernels for H100 are in {cache}: 1 new" in result.output
    assert {"planning: 3 of 3", "compiling in 1 processes: 0 of 1"} <= set(lines(result))

    monkeypatch.setattr(compiler, "_compile", lambda *_: pytest.fail("the cache missed"))
    served = plan(anygemm.quantize, empty(777, 7168))
    assert compiler.compile_call(served.steps[0], served.device).code.startswith(b"\x7fELF")

    monkeypatch.setattr(warmup, "run_in_processes", lambda *_: pytest.fail("a warm cache needs no process"))
    assert f"are in {cache}: 0 new" in run("warmup --model . --target sm90").output
    next(cache.iterdir()).write_bytes(b"torn")
    assert not compiler.is_cached(served.steps[0], served.device)


@pytest.mark.parametrize(("setting", "option"), [(False, False), (True, False), (False, True)])
def test_warmup_follows_deterministic_mode_and_needs_no_engine(run, tmp_path, cache, monkeypatch, setting, option):
    save(tmp_path, V32)
    modes = set()

    def calls(*_):
        modes.add(settings.current().deterministic)
        return [partial(anygemm.quantize, empty(4, 128))]

    monkeypatch.setattr(warmup, "serving_calls", calls)
    monkeypatch.setattr(compiler, "is_cached", lambda *_: True)
    with anygemm.override(deterministic=setting):
        result = run("warmup --model . --target sm80" + " --deterministic" * option)
    assert (result.exit_code, modes) == (0, {setting or option}), result.output


def test_warmup_compiles_what_the_plug_in_would(run, tmp_path, cache, monkeypatch):
    save(tmp_path, SMALL | {"num_hidden_layers": 1, "quantization_config": configs.FP8 | {"ignore": ["mlp", "o_proj"]}})
    compiled = {}
    monkeypatch.setattr(warmup, "serving_calls", lambda *_: [])
    monkeypatch.setattr(warmup, "_OTHER_SM_COUNTS", {})
    monkeypatch.setattr(warmup, "_compile_missing", lambda kernels, _: compiled.update(kernels))
    assert run("warmup --model . --target sm90").exit_code == 0
    for rows in (1, 5, 100, 3000):
        call = partial(anygemm.linear, empty(rows, 256, dtype=torch.bfloat16), pair(768, 256, (128, 128)))
        with settings.scoped(pdl=True):
            assert set() < kernels_of([call], TARGETS["sm90"]).keys() <= compiled.keys()


@pytest.mark.parametrize(("total", "shown"), [(3, [0, 1, 2, 3]), (1000, range(0, 1001, 100))])
def test_a_log_gets_a_few_lines_of_progress(capsys, monkeypatch, total, shown):
    monkeypatch.setattr(terminal, "_errors", Console(stderr=True, force_terminal=True, highlight=False))
    assert list(terminal.tracked(range(total), "work", total)) == list(range(total))
    assert capsys.readouterr().err.splitlines() == [f"work: {done} of {total}" for done in shown]


def test_a_kernel_that_is_not_saved_is_an_error(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ANYGEMM_CACHE_DIR", str(tmp_path / "file"))
    monkeypatch.setattr(compiler, "_compile", lambda *_: compiler.Binary("kernel", 128, 0, "", b""))
    with pytest.raises(anygemm.AnygemmError, match="kernel was not saved"):
        warmup._compile_and_save(plan(anygemm.quantize, empty(4, 128)).steps[0], TARGETS["sm90"])


@pytest.mark.gpu
def test_real_calls_compile_nothing_after_warmup(run, tmp_path, cache, monkeypatch):
    model = configs.describe(tmp_path, SMALL)
    assert run("doctor --model .").exit_code == 0
    result = run("warmup --model . --jobs 4")
    assert result.exit_code == 0, result.output

    monkeypatch.setattr(compiler, "_compile", lambda call, _: pytest.fail(f"{call.name} ({call.summary}) is missing"))
    for n, k, _ in (layer.weight for layer in model.layers):
        weight = torch.ones(n, k, device="cuda").to(torch.float8_e4m3fn), torch.ones(n // 128, k // 128, device="cuda")
        for rows in (1, 7, 100, 1234, 20000):
            assert (anygemm.linear(torch.ones(rows, k, dtype=torch.bfloat16, device="cuda"), weight) == k).all()
