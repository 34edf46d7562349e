"""The GEMM's back ends."""

from anygemm.gemm.backend import GemmBackend, Product
from anygemm.gemm.backends.hopper.backend import Hopper
from anygemm.gemm.backends.portable.backend import Portable
from anygemm.gemm.backends.reference import Reference
from anygemm.runtime.plan import Plan, Refusal

BACKENDS: dict[str, GemmBackend] = {"hopper": Hopper(), "portable": Portable(), "reference": Reference()}


def choose_backend(plan: Plan, *products: Product) -> GemmBackend:
    """The first that takes them all."""

    def refusal(backend: GemmBackend) -> Refusal | None:
        return next(filter(None, map(backend.refusal, products)), None)

    for product in products:
        if obstacle := product.tensor_core_obstacle():
            plan.miss_tuned_path(obstacle.reason, obstacle.remedy)
    return plan.choose(BACKENDS, refusal)
