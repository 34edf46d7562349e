"""One checked call of `sparse_attention`."""

from typing import NamedTuple

from anygemm.core.views import View


class Problem(NamedTuple):
    q: View  # [tokens, heads, width]
    latent: View  # [slots, width]
    indices: View  # [tokens, k]
    out: View  # [tokens, heads, value size]
    lse: View  # [tokens, heads]
    scale: float
