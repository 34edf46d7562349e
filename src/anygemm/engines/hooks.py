"""Tell the lower layers, which may not import `engines`, what they need to know about them."""

from anygemm.core import settings
from anygemm.engines import compile_ahead
from anygemm.engines.registry import ENGINES
from anygemm.runtime import observers


def install() -> None:
    for engine in ENGINES:
        settings.follow_deterministic_mode(*engine.batch_invariance)
    observers.observe_new_plans(compile_ahead.on_new_plan)
