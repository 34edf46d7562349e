"""Build any one rank of a model in this process, with the installed engine's own layers and loader."""

import contextlib
import importlib.util
import os
from types import SimpleNamespace

import pytest
import torch

PACKAGE = "vllm" if importlib.util.find_spec("vllm") else "aphrodite"
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
MAX_TOKENS = 256
ARCH = int(os.environ.get("ANYGEMM_ARCH", "90"))  # With no GPU, that of the card that is pretended.
IS_HOPPER = ARCH == 90
ON_HOPPER = pytest.mark.skipif(not IS_HOPPER, reason="the engine gives it to other kernels before Hopper")


def engine(module):
    return importlib.import_module(f"{PACKAGE}.{module}")


class Alone:
    """A communicator to which the other ranks send nothing, so a layer gives its own rank's share of each sum."""

    all2all_manager = SimpleNamespace(world_size=1)

    def all_reduce(self, tensor):
        return tensor

    def dispatch(self, tokens, weights, ids, is_sequence_parallel=False, extra_tensors=None):
        return (tokens, weights, ids, extra_tensors) if extra_tensors else (tokens, weights, ids)

    def combine(self, tokens, *_):
        return tokens

    def allocate_combine_input(self, *_):
        return None

    def combine_into_output(self, tokens, out, *_):
        return out.copy_(tokens)


def configure(checkpoint, **arguments):
    (architecture,) = checkpoint.config["architectures"]
    registry = engine("model_executor.models").ModelRegistry
    # Given the class itself, the registry starts no second Python to inspect it.
    registry.register_model(architecture, registry.models[architecture].load_model_cls())
    limits = {"max_model_len": MAX_TOKENS, "max_num_batched_tokens": MAX_TOKENS, "max_num_seqs": 16}
    defaults = {"skip_tokenizer_init": True, "enforce_eager": True, **limits}
    config = (
        engine("engine.arg_utils").EngineArgs(str(checkpoint.folder), **defaults | arguments).create_engine_config()
    )
    config.device_config.device = DEVICE
    config.attention_config.sparse_mla_shard_q = False  # It would map the other ranks' memory.
    config.compilation_config.fast_moe_cold_start = False  # It lets each layer run only once in a forward context.
    return config


@contextlib.contextmanager
def as_rank(config, rank, tp=1, dp=1, ep=False):
    distributed, parallel = engine("distributed"), config.parallel_config
    with getattr(engine("config"), f"set_current_{PACKAGE}_config")(config), contextlib.ExitStack() as stack:
        if not distributed.model_parallel_is_initialized():
            distributed.initialize_model_parallel(1, 1)
        for group, size, place in (
            (distributed.get_tp_group(), tp, rank % tp),
            (distributed.get_dp_group(), dp, rank // tp),
            (distributed.get_ep_group(), tp * dp, rank),
        ):
            stack.callback(vars(group).update, dict(vars(group)))
            vars(group).update(
                world_size=size, rank_in_group=place, device_communicator=Alone(), use_custom_op_call=False
            )
        stack.enter_context(engine("forward_context").set_forward_context(None, config))
        parallel.tensor_parallel_size, parallel.data_parallel_size, parallel.enable_expert_parallel = tp, dp, ep
        if dp > 1 and parallel.all2all_backend == "auto":
            parallel.all2all_backend = "allgather_reducescatter"
        yield


def load(config):
    loader = engine("model_executor.model_loader").get_model_loader(config.load_config)
    return loader.load_model(config, config.model_config)
