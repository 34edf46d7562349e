"""Print a digest of each kernel variant's machine code, and its label: `python tools/kernel_digests.py [WORD ...]`.

With words, only the variants whose labels hold them all. The kernel cache keeps what is compiled.
"""

import hashlib
import io
import re
import sys

from elftools.elf.elffile import ELFFile

from anygemm.core.processes import default_workers, run_in_processes
from anygemm.runtime import compiler
from variants import PORTABLE_TARGETS, kernels

# Instructions and their constants. The other sections hold names and line numbers, which a refactoring changes.
_CODE_SECTIONS = re.compile(r"\.text|\.nv\.constant")


def label(call, device):
    return f"{f'sm{device.arch}' if device.capability else device.arch} {call.name}: {call.summary}"


def describe(call, device):
    binary = compiler.compile_call(call, device)
    digest = hashlib.sha256(repr((device.arch, binary.threads, binary.shared_memory)).encode())
    for section in ELFFile(io.BytesIO(binary.code)).iter_sections():
        if _CODE_SECTIONS.match(section.name):
            digest.update(section.data())
    return f"{digest.hexdigest()[:20]} {label(call, device)}"


if __name__ == "__main__":
    calls = [call for call in kernels(PORTABLE_TARGETS) if all(word in label(*call) for word in sys.argv[1:])]
    for job in run_in_processes(describe, calls, default_workers()):
        print(job.result())
