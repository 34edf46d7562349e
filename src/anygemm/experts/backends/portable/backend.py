"""The portable back end's steps. It refuses nothing."""

from anygemm.experts.backends.portable import activation, gemv, permutation, router, routing


class Portable:
    prefers_gemv = staticmethod(gemv.prefers_gemv)
    plan_gemv = staticmethod(gemv.plan_gemv)
    plan_route = staticmethod(router.plan_route)
    plan_sort = staticmethod(routing.plan_sort)
    plan_permute = staticmethod(permutation.plan_permute)
    plan_activate = staticmethod(activation.plan_activate)
    plan_weighted_sum = staticmethod(permutation.plan_weighted_sum)

    def symmetric_memory_refusal(self) -> None:
        return None
