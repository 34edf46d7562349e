"""The one edit of machine code. The instructions are as ptxas 13.4 encodes them."""

import struct

import pytest

from anygemm.primitives.sass import keep_ffma_operands

YIELDS, KEEPS = 0x000FC200000000FF << 64, 0x080FE200000000FF << 64
FIRST, SECOND = 0x0000008A1C7D7223, 0x0000008A1D7C7223  # FFMA R125, R28, R138, RZ and FFMA R124, R29, R138, RZ


def elf(instructions, flags=0x6):
    """A file with one section, after the file's header and before the section's."""
    code = b"".join(each.to_bytes(16, "little") for each in instructions)
    header = struct.pack("<40xQ10xHH2x", 64 + len(code), 64, 1)
    return header + code + struct.pack("<8x4Q24x", flags, 0, 64, len(code))


def test_an_ffma_keeps_the_operand_that_the_next_one_shares():
    edited = keep_ffma_operands(elf([FIRST | YIELDS, SECOND | KEEPS, FIRST | YIELDS]))
    assert edited == elf([FIRST | KEEPS, SECOND | KEEPS, FIRST | YIELDS])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param(FIRST, SECOND + (1 << 32), id="another operand"),
        pytest.param(FIRST & ~0xFF0000 | 138 << 16, SECOND, id="it overwrites the operand"),
        pytest.param(FIRST - 0x7000, SECOND, id="predicated"),
        pytest.param(FIRST, SECOND - 3, id="FMUL follows"),
        pytest.param(FIRST | 2 << 105, SECOND, id="it stalls"),
        pytest.param(FIRST, SECOND | 1 << 116, id="the next one waits for a load"),
    ],
)
def test_other_pairs_are_left(first, second):
    cubin = elf([first | YIELDS, second | KEEPS])
    assert keep_ffma_operands(cubin) == cubin


def test_data_is_left():
    cubin = elf([FIRST | YIELDS, SECOND | KEEPS], flags=0x2)
    assert keep_ffma_operands(cubin) == cubin
