"""The top-k kernel's limits, and its shared memory in bytes."""

GROUP = 8  # Consecutive logits that a thread loads at once, and marks in one byte of the bitmap.
BIN_BITS = 12
BINS = 1 << BIN_BITS
MAX_CANDIDATES = 256  # Each is compared with all the others.
MAX_CLUSTER = 8
LONGEST_SOLO_ROW = 16384  # One CTA takes such a row sooner than a cluster can meet twice.

BIN_SUMS = 0  # One for each 32nd of the bins.
WARP_VALUES = BIN_SUMS + 4 * 32  # Two words for each warp.
CUT = WARP_VALUES + 8 * 32  # The bin that the first warp has found, and its four counts.
APPENDED = CUT + 4 * 6  # This CTA's candidates so far.
EARLIER_WINNERS = APPENDED + 4  # Chosen candidates in the slices before this CTA's.
CANDIDATES = EARLIER_WINNERS + 4
HISTOGRAM = CANDIDATES + 8 * MAX_CANDIDATES  # Later, the chosen offsets. The bitmap follows it.
