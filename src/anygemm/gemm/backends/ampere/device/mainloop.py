"""A warp's products for one stage.

Its sums are a tuple by octet of tokens, then by strip of weights, of an MMA's four registers. A lane's rows are
`quad` and `quad + 8` of each strip. Of both operands it takes the run of K that has its number in the quad.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anygemm.gemm.backends.ampere.arguments import Sources, Step
from anygemm.gemm.backends.ampere.device import copies, scales
from anygemm.gemm.backends.ampere.device.copies import place
from anygemm.gemm.device import decode
from anygemm.primitives import memory, mma, ptx


@gluon.jit
def zeros(HEIGHT: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    STRIPS: gl.constexpr = SPEC.strips
    return (((gl.to_tensor(0.0),) * 4,) * STRIPS,) * (HEIGHT // 8)


@gluon.jit
def warp_corner(SPEC: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """This warp's first row, and its number along K."""
    warp = ptx.thread() >> 5
    return warp % SPEC.row_warps * 16 * SPEC.strips, warp // SPEC.row_warps % SPEC.k_warps


@gluon.jit
def multiply_stage(
    sums: gl.tuple, state: gl.tuple, step: Step, sources: Sources, SPEC: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """It also refills the free stage."""
    DEPTH: gl.constexpr = SPEC.warp_depth
    BLOCK: gl.constexpr = SPEC.block_depth
    if not SPEC.refills_late:
        _refill(step, sources, len(sums), SPEC)
    for offset in gl.static_range(0, DEPTH, BLOCK):
        sums, state = _multiply_block(sums, state, step, sources, offset, SPEC)
    return sums, state


@gluon.jit
def _refill(step: Step, sources: Sources, OCTETS: gl.constexpr, SPEC: gl.constexpr) -> None:
    ahead = step.position + (SPEC.stages - 1) * SPEC.depth
    if SPEC.refills_late:
        copies.start(sources, step.free_slot, ahead, 8 * OCTETS, SPEC)
    else:
        copies.start_if_inside(sources, step.free_slot, ahead, 8 * OCTETS, SPEC)


@gluon.jit
def _multiply_block(
    sums: gl.tuple, state: gl.tuple, step: Step, sources: Sources, OFFSET: gl.constexpr, SPEC: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """The part of K, at OFFSET in the warp's share, that has one word of scales in each row."""
    ROWS: gl.constexpr = 2 * SPEC.strips
    RUN: gl.constexpr = SPEC.run
    SCALING: gl.constexpr = SPEC.scaling
    units, nans = state
    start = warp_corner(SPEC)[1] * SPEC.warp_depth
    words, factors = () if SCALING == "channel" else _load_scales(step.stage, start, OFFSET, SPEC), ()
    if SCALING == "nvfp4":
        flagged = ()
        for row in gl.static_range(ROWS):
            factors += (decode.fp4_factor(words[row]),)
            flagged += (decode.note_nans(nans[row], (words[row],)),)
        nans = flagged
    elif SCALING == "rescale":
        ratios, new_units = (), ()
        for row in gl.static_range(ROWS):
            factor, unit = scales.split(words[row])
            factors, new_units = factors + (factor,), new_units + (unit,)
            ratios += (units[row] * mma.reciprocal(unit),)
        sums, units = _scale_and_add(sums, ratios, None), new_units
    elif SCALING != "mx":
        factors = (gl.to_tensor(decode.FP4_FACTOR if SPEC.is_fp4 else decode.FP8_FACTOR),) * ROWS

    products = zeros(8 * len(sums), SPEC) if SCALING == "promote" else sums
    for offset in gl.static_range(OFFSET, OFFSET + SPEC.block_depth, 4 * RUN):
        if SCALING == "mx":
            factors = scales.powers_of_two(words, start + offset, sources.k_end - step.position, RUN)
        products, nans = _multiply_runs(products, nans, factors, step, sources, offset, SPEC)
    if SCALING == "promote":
        floats = ()
        for row in gl.static_range(ROWS):
            floats += (words[row].to(gl.float32, bitcast=True),)
        products = _scale_and_add(products, floats, sums)
    return products, (units, nans)


@gluon.jit
def _load_scales(stage: gl.tensor, start: gl.tensor, OFFSET: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """The word of each of this lane's rows, at `start + OFFSET` along the stage's K."""
    ROWS: gl.constexpr = 2 * SPEC.strips
    WORDS: gl.constexpr = SPEC.rows // SPEC.scale_rows
    own = start // SPEC.scale_depth * WORDS + (warp_corner(SPEC)[0] + (ptx.thread() >> 2 & 7)) // SPEC.scale_rows
    address = stage + 4 * own + (SPEC.scales_offset + OFFSET // SPEC.scale_depth * WORDS * 4)
    words = (memory.load_integer(address),)
    for row in gl.static_range(1, ROWS):  # The compiler merges the work of rows that share a word.
        words += (memory.load_integer(address + 32 * row) if SPEC.scale_rows == 1 else words[0],)
    return words


@gluon.jit
def _multiply_runs(
    sums: gl.tuple,
    nans: gl.tuple,
    factors: gl.tuple,
    step: Step,
    sources: Sources,
    OFFSET: gl.constexpr,
    SPEC: gl.constexpr,
) -> tuple[gl.tuple, gl.tuple]:
    """A quad's four runs, eight values of each at a time."""
    RUN: gl.constexpr = SPEC.run
    PER_BYTE: gl.constexpr = 2 if SPEC.is_fp4 else 1
    first_row, k_warp = warp_corner(SPEC)
    quad, run = ptx.thread() >> 2 & 7, k_warp * SPEC.warp_depth + (ptx.thread() & 3) * SPEC.run
    own = place(first_row + quad, run // PER_BYTE >> 4, SPEC.weight_pitch, False) + (run // PER_BYTE & 15)
    address, codes = _past(step.stage, own, OFFSET // PER_BYTE), ()
    for row in gl.static_range(len(factors)):
        if SPEC.run // PER_BYTE == 4:
            codes += ((memory.load_integer(address + 8 * row * SPEC.weight_pitch),),)
        elif SPEC.run // PER_BYTE == 8:
            codes += (memory.load_two_integers(address + 8 * row * SPEC.weight_pitch),)
        else:
            codes += (memory.load_vector(address + 8 * row * SPEC.weight_pitch),)

    if not SPEC.is_fp4:
        flagged = ()
        for row in gl.static_range(len(factors)):
            flagged += (decode.note_nans(nans[row], codes[row]),)
        nans = flagged

    own = place(quad, run >> 3, SPEC.token_pitch, SPEC.run == 32)
    for part in gl.static_range(RUN // 8):
        weights = ()
        for row in gl.static_range(len(factors)):
            if SPEC.is_fp4:
                weights += (decode.fp4(codes[row][part], factors[row], SPEC.scaling == "mx"),)
            else:
                # A use of the flags. Without one, ptxas keeps all codes in registers, to test them last.
                zero = nans[row] if part == RUN // 8 - 1 else gl.to_tensor(0)
                weights += (_decode_fp8(codes[row][2 * part : 2 * part + 2], factors[row], zero, SPEC),)
        address = _past(step.stage, own, 2 * OFFSET + 16 * part) + SPEC.tokens_offset
        sums = _multiply_octets(sums, weights, address, SPEC)
        if SPEC.refills_late and OFFSET == 0 and part == 0:
            _refill(step, sources, len(sums), SPEC)
    return sums, nans


@gluon.jit
def _decode_fp8(words: gl.tuple, factor: gl.tensor, zero: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    """UE8M0 has all of BF16's range, so its factor cannot also be the one that restores the values."""
    first = gl.to_tensor(decode.FP8_FACTOR) if SPEC.scaling == "mx" else factor
    pairs = decode.fp8(words[0], first, zero, SPEC.is_fp16) + decode.fp8(words[1], first, zero, SPEC.is_fp16)
    scaled = ()
    for index in gl.static_range(len(pairs)):
        scaled += (mma.multiply_pairs(pairs[index], factor) if SPEC.scaling == "mx" else pairs[index],)
    return scaled


@gluon.jit
def _past(stage: gl.tensor, own: gl.tensor, BYTES: gl.constexpr) -> gl.tensor:
    """The address BYTES further along a row than the swizzled offset `own`. Whole lines become a load's immediate."""
    return stage + (own ^ (BYTES % 128)) + BYTES // 128 * 128


@gluon.jit
def _multiply_octets(sums: gl.tuple, weights: gl.tuple, address: gl.tensor, SPEC: gl.constexpr) -> gl.tuple:
    added = ()
    for octet in gl.static_range(len(sums)):
        tokens = memory.load_vector(address + 8 * octet * SPEC.token_pitch)
        added += (_multiply_octet(sums[octet], weights, tokens, SPEC.is_fp16),)
    return added


@gluon.jit
def _multiply_octet(sums: gl.tuple, weights: gl.tuple, tokens: gl.tuple, IS_FP16: gl.constexpr) -> gl.tuple:
    for word in gl.static_range(0, 4, 2):
        added = ()
        for strip in gl.static_range(len(sums)):
            upper, lower = weights[2 * strip][word : word + 2], weights[2 * strip + 1][word : word + 2]
            added += (mma.multiply(upper, lower, tokens[word : word + 2], sums[strip], not IS_FP16),)
        sums = added
    return sums


@gluon.jit
def _scale_and_add(sums: gl.tuple, factors: gl.tuple, addends: gl.tuple) -> gl.tuple:
    """Multiply each row by its factor. `addends` may be None."""
    scaled = ()
    for octet in gl.static_range(len(sums)):
        scaled += (scale_octet(sums[octet], factors, None if addends is None else addends[octet]),)
    return scaled


@gluon.jit
def scale_octet(sums: gl.tuple, factors: gl.tuple, addends: gl.tuple) -> gl.tuple:
    scaled = ()
    for strip in gl.static_range(len(sums)):
        registers = ()
        for register in gl.static_range(4):
            value = sums[strip][register] * factors[2 * strip + register // 2]
            registers += (value if addends is None else value + addends[strip][register],)
        scaled += (registers,)
    return scaled
