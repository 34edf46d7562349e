"""A trained model's perplexity in vLLM, with and without anygemm.

`build` writes SmolLM2-135M as a block-FP8 Mixtral that computes the same function: each MLP is cut into four experts,
all of which every token takes, and zeros pad the widths to whole scale blocks, as stock vLLM needs.
"""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from torch.nn.functional import pad

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = Path(__file__).parents[1] / "examples" / "opticks.txt"
WINDOW = 1024  # Tokens that are scored together.
EXPERTS, HIDDEN, HEADS, KEY_HEADS = 4, 640, 12, 4
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command()
def build(folder: Path, text: Annotated[list[Path] | None, typer.Option(help="A UTF-8 file to score.")] = None) -> None:
    """Write the checkpoint and the text's tokens, and print the original model's perplexity in FP32."""
    from safetensors.torch import save_file
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import anygemm

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    joined = "\n\n".join(path.read_text(encoding="utf-8") for path in text or [TEXT])
    tokens = AutoTokenizer.from_pretrained(MODEL)(joined).input_ids
    windows = [tokens[first : first + WINDOW] for first in range(0, len(tokens) - 1, WINDOW - 1)]
    tensors, config = as_mixtral(model)
    for name in [name for name in tensors if name.endswith(("_proj.weight", ".w1.weight", ".w2.weight", ".w3.weight"))]:
        tensors[name], tensors[f"{name}_scale_inv"] = anygemm.quantize(tensors[name], (128, 128))
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8}))
    (folder / "windows.json").write_text(json.dumps(windows))
    with torch.inference_mode():
        batches = [torch.tensor([window]) for window in windows]
        loss = sum(model(batch, labels=batch).loss.item() * (batch.numel() - 1) for batch in batches)
    print(f"unquantised: perplexity {math.exp(loss / (len(tokens) - 1)):.3f} over {len(tokens) - 1} tokens")


@app.command()
def score(folder: Path, batch: Annotated[int, typer.Option(min=1, help="Tokens in a step.")] = WINDOW) -> None:
    """Print the checkpoint's perplexity in vLLM. Run it alone, and under `anygemm run`."""
    from vllm import LLM, SamplingParams

    windows = json.loads((folder / "windows.json").read_text())
    limits = {"max_model_len": WINDOW + 1, "max_num_batched_tokens": batch, "max_num_seqs": 1}
    memory = {"kv_cache_memory_bytes": 1 << 27, "gpu_memory_utilization": 0.02}
    llm = LLM(str(folder), skip_tokenizer_init=True, enforce_eager=True, **limits, **memory)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    replies = llm.generate([{"prompt_token_ids": window} for window in windows], sampling, use_tqdm=False)
    scores = [
        row[token].logprob
        for reply, window in zip(replies, windows, strict=True)
        for row, token in zip(reply.prompt_logprobs[1:], window[1:], strict=True)
    ]
    print(f"vLLM: perplexity {math.exp(-sum(scores) / len(scores)):.3f} over {len(scores)} tokens")


def as_mixtral(model: Any) -> tuple[dict[str, torch.Tensor], dict[str, Any]]:
    """The BF16 tensors of a Llama model, and their config."""
    old, tensors = model.config, {}
    extra, share = HIDDEN - old.hidden_size, old.hidden_size / HIDDEN
    rows = {"q_proj": HEADS * old.head_dim, "k_proj": KEY_HEADS * old.head_dim, "v_proj": KEY_HEADS * old.head_dim}
    for name, tensor in model.named_parameters():
        layer, kind = name.partition(".mlp.")[0], name.split(".")[-2]
        if "norm" in kind:  # The padding lowers the mean square.
            tensors[name] = pad(tensor * math.sqrt(share), (0, extra))
        elif kind == "o_proj":
            tensors[name] = pad(tensor, (0, rows["q_proj"] - tensor.shape[1], 0, extra))
        elif kind == "down_proj":  # A router of zeros gives each expert an equal weight.
            tensors[f"{layer}.block_sparse_moe.gate.weight"] = torch.zeros(EXPERTS, HIDDEN)
            for index, part in enumerate(pad(tensor * EXPERTS, (0, 0, 0, extra)).chunk(EXPERTS, 1)):
                tensors[f"{layer}.block_sparse_moe.experts.{index}.w2.weight"] = part
        elif kind in ("gate_proj", "up_proj"):
            for index, part in enumerate(pad(tensor, (0, extra)).chunk(EXPERTS)):
                tensors[f"{layer}.block_sparse_moe.experts.{index}.w{1 if kind == 'gate_proj' else 3}.weight"] = part
        else:
            tensors[name] = pad(tensor, (0, extra, 0, rows.get(kind, len(tensor)) - len(tensor)))
    kept = ("vocab_size", "num_hidden_layers", "head_dim", "max_position_embeddings", "tie_word_embeddings")
    config = {key: getattr(old, key) for key in kept} | {
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "dtype": "bfloat16",
        "hidden_size": HIDDEN,
        "intermediate_size": old.intermediate_size // EXPERTS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KEY_HEADS,
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": EXPERTS,
        "rms_norm_eps": old.rms_norm_eps * share,
        "rope_theta": old.rope_parameters["rope_theta"],
    }
    return {name: tensor.detach().bfloat16().contiguous() for name, tensor in tensors.items()}, config


if __name__ == "__main__":
    app()
