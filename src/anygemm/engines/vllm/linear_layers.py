"""Describe one of the engine's linear layers as it creates its weights, and decide whether to take it."""

from collections.abc import Callable, Mapping
from typing import Any

from anygemm.engines.vllm import releases, sparse, startup, workloads
from anygemm.engines.vllm.linear import LinearFacts, refusal

_CONTEXT_ROWS = 1 << 17  # MLA expands a cached context by kv_b_proj, in chunks that outgrow a batch.


def runs(stock: Callable[..., None], method: Any, layer: Any) -> bool:
    """Other methods borrow or extend these, to load weights that they then transform."""
    outer = layer.quant_method if isinstance(layer, releases.LinearLayer) else None
    inner = getattr(layer, "scheme", None) if type(outer).__name__ == "CompressedTensorsLinearMethod" else outer
    return inner is method and stock.__qualname__.startswith(f"{type(method).__name__}.")


def decide(given: Mapping[str, Any], with_format: Callable[[LinearFacts], LinearFacts]) -> workloads.Linear | None:
    """The layer's workload, if it is taken. `given` are the arguments of its `create_weights`."""
    layer, workload = given["layer"], None
    try:
        config = releases.current_config()
        facts = with_format(_describe(config, given))
        if (reason := refusal(facts)) is None:
            tokens = max(config.scheduler_config.max_num_batched_tokens, _CONTEXT_ROWS * facts.is_absorbed)
            adds_bias = layer.has_bias and not layer.skip_bias_add and not (facts.split == "k" and layer.tp_rank)
            workload = workloads.Linear.of(facts, tokens, bool(adds_bias))
    except Exception as error:  # noqa: BLE001 - it leaves the layer to the engine.
        reason = startup.blame(layer.prefix, error)
    if not startup.decide("linear", layer.prefix, reason, workload):
        return None
    startup.unused.add(layer.prefix)
    return workload


def _describe(config: Any, given: Mapping[str, Any]) -> LinearFacts:
    layer, parts, k = given["layer"], tuple(given["output_partition_sizes"]), given["input_size_per_partition"]
    whole_k, whole_n = given.get("input_size", layer.input_size), given.get("output_size", layer.output_size)
    variable = releases.first_set("DISABLED_KERNELS", "TEST_FORCE_FP8_MARLIN")
    deployment = startup.describe_deployment()._replace(dtype=given["params_dtype"])
    return LinearFacts(
        parts,
        k,
        deployment,
        split="k" if k != whole_k else "n" if sum(parts) != whole_n else None,
        is_mamba_input=layer.prefix.endswith(".in_proj"),
        is_batched=deployment.architecture in sparse.V4 and layer.prefix.endswith(".wo_a"),
        is_absorbed=layer.prefix.endswith("kv_b_proj"),
        user_choice=variable or releases.model_wide_choice(config),
    )
