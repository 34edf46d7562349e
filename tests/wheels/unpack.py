"""Unpack each wheel in a folder into one named after its engine, without the binaries that only a GPU needs."""

import shutil
import sys
import zipfile
from pathlib import Path


def unpack(wheel):
    destination = wheel.parent / wheel.name.partition("-")[0].removesuffix("_engine")
    shutil.rmtree(destination, ignore_errors=True)
    with zipfile.ZipFile(wheel) as archive:
        small = [each for each in archive.infolist() if each.file_size < 1 << 21 and ".so" not in each.filename]
        needed = [each for each in archive.infolist() if each.filename.endswith(".py") or "deep_gemm" in each.filename]
        archive.extractall(destination, {*small, *needed})
    wheel.unlink()
    print(f"Unpacked {wheel.name}")


if __name__ == "__main__":
    for path in sorted(Path(sys.argv[1]).glob("*.whl")):
        unpack(path)
