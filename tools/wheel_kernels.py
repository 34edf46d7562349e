"""The native GPU kernels in a wheel, and the size of each one's machine code for each architecture."""

import collections
import re
import subprocess
import tempfile
import zipfile
from pathlib import Path

import torch
import triton

ARCHS = (80, 86, 90)


def read(wheel):
    """For each kernel's name as a profiler shows it, the bytes of its code by compute capability."""
    sizes = collections.defaultdict(dict)
    with zipfile.ZipFile(wheel) as archive:
        for member in (name for name in archive.namelist() if name.endswith(".so")):
            with tempfile.TemporaryDirectory() as folder:
                library = archive.extract(member, folder)
                for arch in ARCHS:
                    for name, size in _functions(library, arch, Path(folder)):
                        sizes[torch._C._demangle(name)][arch] = size
    return dict(sizes)


def _functions(library, arch, folder):
    command = [triton.knobs.nvidia.cuobjdump.path, "--extract-elf", f"sm_{arch}", library]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)  # It fails where there is no such code.
    for cubin in folder.glob("*.cubin"):
        symbols = subprocess.run(["nm", "--print-size", cubin], capture_output=True, text=True, check=True).stdout
        yield from (
            (name, int(size, 16)) for size, name in re.findall(r"^\w+ (\w+) [TtW] (\w+)$", symbols, re.MULTILINE)
        )
        cubin.unlink()


def family(name):
    """A kernel's name without its namespaces, template arguments and parameters."""
    plain = re.sub(r"^std::enable_if<.*?>::type |\(anonymous namespace\)", "", name)
    return re.split("::| ", re.split("[<(]", plain)[0])[-1]
