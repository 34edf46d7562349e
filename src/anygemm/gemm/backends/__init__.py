"""The GEMM's back ends."""

from anygemm.formats.operands import Operand
from anygemm.gemm.backend import GemmBackend, Product
from anygemm.gemm.backends.ampere.backend import Ampere
from anygemm.gemm.backends.hopper.backend import Hopper
from anygemm.gemm.backends.portable.backend import Portable
from anygemm.gemm.backends.reference import Reference
from anygemm.runtime.plan import Plan, Refusal

BACKENDS: dict[str, GemmBackend] = {
    "hopper": Hopper(),
    "ampere": Ampere(),
    "portable": Portable(),
    "reference": Reference(),
}


def choose_backend(plan: Plan, *products: Product) -> GemmBackend:
    """The first that takes them all."""

    def refusal(backend: GemmBackend) -> Refusal | None:
        return next(filter(None, map(backend.refusal, products)), None)

    for product in products:
        if obstacle := product.tensor_core_obstacle():
            plan.miss_tuned_path(obstacle.reason, obstacle.remedy)
    return plan.choose(BACKENDS, refusal)


def is_weight_only(plan: Plan, rows: float, *weights: Operand) -> bool:
    """Whether float tokens stay as they are, where each matrix of these weights gets this many on average."""
    return all(plan.preferred(BACKENDS).is_weight_only(plan, rows, weight) for weight in weights)
