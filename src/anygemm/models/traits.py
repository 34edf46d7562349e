"""What tensors do not show: a model's activation function, and the quirks of its code."""

from collections.abc import Callable
from typing import NamedTuple

from anygemm.core.activations import UNGATED_FUNCTIONS, Activation, GeGLU, SiTU, StepSwiGLU, SwiGLU, Ungated
from anygemm.models.config import Config


class Traits(NamedTuple):
    function: str | None = None  # The activation, whatever the config calls it.
    is_interleaved: bool = False
    weights_the_input: bool = False
    is_transposed: bool = False  # Its linear layers are stored as [K, N].


_TRAITS = {
    "gpt_oss": Traits("swigluoai", is_interleaved=True),
    "llama4_text": Traits(weights_the_input=True),
    "llama4": Traits(weights_the_input=True),
    "gpt2": Traits(is_transposed=True),
}
_FUNCTION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act", "activation_function")
_FUNCTION_NAMES = {"swish": "silu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


def _clamp(config: Config) -> float | None:
    return config.number("swiglu_limit", may_be_infinite=True) or None


def _situ(config: Config) -> Activation:
    return SiTU(config.number("activation_situ_beta") or 1, config.number("activation_situ_linear_beta") or 0)


# The gated functions that anygemm has.
_ACTIVATIONS: dict[str, Callable[[Config], Activation]] = {
    "silu": lambda config: SwiGLU(_clamp(config)),
    "swigluoai": lambda config: SwiGLU(_clamp(config) or 7.0, config.number("swiglu_alpha") or 1.702, 1.0),
    "situ": _situ,
    "gelu": lambda _: GeGLU(),
    "gelu_tanh": lambda _: GeGLU("tanh"),
}


def _stated_function(config: Config) -> str:
    key = next(filter(config.word, _FUNCTION_KEYS), None)
    if key and not (config.word(key).isascii() and config.word(key).isidentifier()):
        raise config.fault(key, "be the name of a function")
    return config.word(key).lower() if key else "silu"


def traits_of(family: str) -> Traits:
    return _TRAITS.get(family, Traits())


def activation_of(
    config: Config, traits: Traits, layer: int, is_routed: bool, is_gated: bool = True
) -> tuple[str, Activation | None]:
    """The name of a decoder layer's function, and anygemm's form of it if there is one."""
    given = traits.function or _stated_function(config)
    name = _FUNCTION_NAMES.get(given, given)
    if not is_gated:
        return name, Ungated(name) if name in UNGATED_FUNCTIONS else None
    key = "swiglu_limits" if is_routed else "swiglu_limits_shared"  # Step's models clamp only some layers.
    if any(limit := config.items(key)[layer : layer + 1]):
        return "swiglustep", StepSwiGLU(Config(config.path, {key: limit[0]}, prefix=config.prefix).number(key))
    return name, _ACTIVATIONS[name](config) if name in _ACTIVATIONS else None
