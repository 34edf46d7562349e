"""The checked description of a call of `sparse_attention`, which every back end takes."""

from typing import NamedTuple

from anygemm.core.views import View


class Problem(NamedTuple):
    q: View  # [tokens, heads, width]
    latent: View  # [slots, width]. A slot is a key, and its first columns are also the value.
    indices: View  # [tokens, k]. One that is no slot must be skipped.
    out: View  # [tokens, heads, value size], contiguous.
    lse: View  # [tokens, heads], contiguous: the natural log of the sum of exp(score).
    scale: float
