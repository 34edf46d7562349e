"""Prove with no GPU that two commits have the same machine code, as a move or a rename must leave it."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[1]
LISTER = "tools/kernel_digests.py"


def digests_of_tree(tree, words):
    """Each tree lists its own variants, so modules and kernels may have moved."""
    folders = [tree / "src", tree / "tests", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders)), "TRITON_INTERPRET": "0"}
    lines = subprocess.check_output([sys.executable, tree / LISTER, *words], env=environment, text=True).splitlines()
    return dict(line.split(" ", 1) for line in lines)


def digests_of_commit(commit, words):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "-C", REPOSITORY, "archive", commit])
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        if not Path(folder, LISTER).exists():
            sys.exit(f"{commit} has no {LISTER}, so its kernels cannot be listed")
        return digests_of_tree(Path(folder), words)


def differences(old, new):
    gone = [f"- {label}" for digest, label in old.items() if digest not in new]
    added = [f"+ {label}" for digest, label in new.items() if digest not in old]
    return sorted(gone + added, key=lambda line: line[2:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", help="A commit.")
    parser.add_argument("new", nargs="?", help="Another commit. By default the working tree.")
    parser.add_argument("--only", default="", help="Words of the labels to compare, such as 'sm90 hopper_dense'.")
    arguments = parser.parse_args()
    words = arguments.only.split()
    old = digests_of_commit(arguments.old, words)
    new = digests_of_commit(arguments.new, words) if arguments.new else digests_of_tree(REPOSITORY, words)
    if not old and not new:
        sys.exit(f"no kernel's label holds {words}")
    same = len(old.keys() & new.keys())
    print(*differences(old, new), f"{same} of {len(old)} kernels have the same machine code", sep="\n")
    return 0 if same == len(old) else 1  # A further variant is no change.


if __name__ == "__main__":
    sys.exit(main())
