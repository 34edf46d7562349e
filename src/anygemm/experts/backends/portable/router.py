"""The launch of the router's top-k. A CTA takes a token, and up to 512 experts it is one warp."""

from anygemm.core.integers import next_power_of_two
from anygemm.core.views import View
from anygemm.experts.records import Router
from anygemm.runtime.kernels import KernelCall, Matrices, Pointer
from anygemm.runtime.plan import Plan

WARP_EXPERTS = 512  # Past these, registers cost more than reducing through shared memory does.
MAX_WARPS = 16
SPARE_BITS = 13  # A BF16 or FP16 number leaves these low bits of an FP32 clear.


def plan_route(
    plan: Plan, router: Router, logits: View, bias: View | None, is_padding: View | None, ids: View, weights: View
) -> None:
    tokens, experts = logits.shape
    group_size = experts // router.groups
    tile = next_power_of_two(router.groups) * next_power_of_two(group_size)
    can_pack = bias is None and logits.dtype.itemsize == 2 and experts <= 1 << SPARE_BITS
    call = KernelCall(
        "anygemm.experts.backends.portable.device.router:choose_experts",
        {
            "logits": Matrices.by_rows(logits),
            "bias": bias and Matrices.by_rows(bias),
            "is_padding": is_padding and Matrices.scattered(is_padding),
            "topk_ids": Pointer(ids, hinted=False),
            "topk_weights": Pointer(weights, hinted=False),
            "tokens": tokens,
            "top_k": router.top_k,
            "top_groups": router.top_groups,
            "scale": router.scale,
        },
        {
            "SCORING": router.scoring,
            "RENORMALIZE": router.renormalize,
            "GROUPS": router.groups,
            "GROUP_SIZE": group_size,
            "TILE": tile,
            "GROUP_TILE": next_power_of_two(group_size),
            "ID_MASK": (1 << SPARE_BITS) - 1 if can_pack else 0,
            "ARCH": plan.device.capability,
        },
        grid=plan.grid(tokens),
        warps=min(max(tile // WARP_EXPERTS, 1), MAX_WARPS),
        summary=f"choose each token's {router.top_k} of {experts} experts",
        starts_early=plan.device.capability >= 90,
    )
    plan.launch(call)
