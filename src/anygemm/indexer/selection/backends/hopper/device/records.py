"""Records that exist only inside the kernel."""

from typing import Any, NamedTuple


class Slice(NamedTuple):
    """A CTA's part of a row. Groups count from the last 16-byte boundary at or before the row's first logit."""

    logits: Any  # The row's first logit.
    length: Any
    skew: Any  # Logits from that boundary to the first.
    first_group: Any  # These two are multiples of 4, so that the slice has whole words of the bitmap.
    end_group: Any
    rank: Any
    ranks: Any  # CTAs that share the row.
    smem: Any
    # Before it is rounded, a logit's bin is `(BINS - 1) * (1 - saturate(logit * slope + intercept))`.
    slope: Any
    intercept: Any


class Cut(NamedTuple):
    """Where the k-th logit lies: in a bin, among the logits whose `sort_key >> shift` is `prefix`.

    Those are the candidates. All logits before them in that order are chosen.
    """

    bin: Any
    prefix: Any
    shift: Any
    candidates: Any
    needed: Any  # Of the candidates.
    # In the slices before this CTA's:
    earlier_candidates: Any
    earlier_chosen: Any
