"""One edit of SM90 machine code, for which ptxas has no option.

From 12.9, ptxas makes every second FFMA of an FP8 kernel yield to other warps, which costs the next one its cached
operand. That is meant for warpgroups that run in step. Ours take turns, and large GEMMs lose 2% to 6% by it. This
restores the two hints as 12.8 sets them. They decide when operands are read, and never a result.
"""

import itertools
import struct

_INSTRUCTION = 16  # Bytes.
_FFMA = 0x7223  # The low 16 bits: never predicated, and with three registers.
_STALL_SHIFT = 105
_HINTS = 1 << 109 | 1 << 123  # Do not yield, and keep the second operand.
_WAITS = 0x3F << 116
_CODE_SECTION = 0x4  # ELF's SHF_EXECINSTR.


def keep_ffma_operands(cubin: bytes) -> bytes:
    edited = bytearray(cubin)
    (table,), (entry_size, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    for header in range(table, table + entry_size * count, entry_size):
        flags, _, start, size = struct.unpack_from("<4Q", cubin, header + 8)
        places = range(start, start + size, _INSTRUCTION) if flags & _CODE_SECTION else ()
        instructions = [int.from_bytes(cubin[place : place + _INSTRUCTION], "little") for place in places]
        for place, (first, second) in zip(places, itertools.pairwise(instructions), strict=False):
            if _can_keep(first, second):
                edited[place : place + _INSTRUCTION] = (first | _HINTS).to_bytes(_INSTRUCTION, "little")
    return bytes(edited)


def _can_keep(first: int, second: int) -> bool:
    """Whether two FFMAs issue back to back, and share a second operand that neither waits for nor overwrites."""
    destination, operand = first >> 16 & 0xFF, first >> 32 & 0xFF
    are_ffmas = first & 0xFFFF == second & 0xFFFF == _FFMA and operand == second >> 32 & 0xFF != destination
    return are_ffmas and first >> _STALL_SHIFT & 0xF == 1 and not second & _WAITS
