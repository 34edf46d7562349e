"""The checked description of a call of `sparse_attention`, which every back end takes."""

from typing import NamedTuple

from anygemm.attention.caches import Cache
from anygemm.core.views import View


class KeyList(NamedTuple):
    """The slots of one cache that each token attends to. A slot is a key, and its first columns are also the value."""

    cache: Cache
    indices: View  # [tokens, k], int32 or int64, with any strides. One that is no slot must be skipped.
    lengths: View | None = None  # [tokens], likewise. Only so many first indices count. It may be below 0 or past k.


class Problem(NamedTuple):
    """One softmax spans the keys of all the lists.

    A sink is the score of one more key, whose value is zero: it multiplies `out` by `1 / (1 + exp(sink - lse))`. It may
    be infinite. `lse` leaves it out, as FlashMLA's does. A token with no keys gets zeros and -inf, whatever the sink.
    """

    q: View  # [tokens, heads, width]
    lists: tuple[KeyList, ...]  # One or two. Their caches hold the same kind of slot, in pages that may differ.
    sinks: View | None  # [heads], FP32, with any stride. `scale` does not apply to them.
    out: View  # [tokens, heads, value size], contiguous.
    lse: View  # [tokens, heads], contiguous: the natural log of the sum of exp(score).
    scale: float
    q_tail: View | None = None  # Only for a back end that `reads_parts`: the columns that follow those of `q`.
