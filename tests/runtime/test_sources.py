"""The digest that keys the disk cache covers all that kernels import, and not the commands."""

import ast
import shutil
from pathlib import Path

import pytest

import anygemm
from anygemm.runtime import sources

PACKAGE = Path(anygemm.__file__).parent


def imported_files(path):
    """The package's own, whether at the top of the file or inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            parent = [node.module] if isinstance(node, ast.ImportFrom) else []
            for name in [*parent, *(".".join([*parent, alias.name]) for alias in node.names)]:
                top, *parts = name.split(".")
                candidates = PACKAGE.joinpath(*parts).with_suffix(".py"), PACKAGE.joinpath(*parts, "__init__.py")
                yield from (file for file in candidates if top == "anygemm" and file.is_file())


def files_of_kernels():
    pending = [
        path for path in PACKAGE.rglob("*.py") if {"device", "primitives"} & set(path.relative_to(PACKAGE).parts)
    ]
    found = set(pending)
    while pending:
        new = set(imported_files(pending.pop())) - found
        found |= new
        pending += new
    return found


@pytest.fixture
def changes_the_digest(tmp_path, monkeypatch):
    copy = shutil.copytree(PACKAGE, tmp_path / "anygemm", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(sources, "_PACKAGE", copy)

    def changes_the_digest(*paths):
        before = sources._read_digest()
        for path in paths:
            with (copy / path.relative_to(PACKAGE)).open("a") as file:
                file.write("# Edited.\n")
        return sources._read_digest() != before

    return changes_the_digest


def test_editing_any_file_that_a_kernel_imports_changes_it(changes_the_digest):
    files = files_of_kernels()
    assert {PACKAGE / "runtime/kernels.py", PACKAGE / "core/views.py"} <= files
    digested = {PACKAGE / path.relative_to(sources._PACKAGE) for path in sources._digested_files(sources._PACKAGE)}
    assert files <= digested
    assert all(map(changes_the_digest, sorted(files)[::20]))


@pytest.mark.parametrize("part", ["__main__.py", "core/processes.py", "bench", "cli", "engines", "models"])
def test_editing_the_commands_keeps_it(changes_the_digest, part):
    paths = [PACKAGE / part] if part.endswith(".py") else list((PACKAGE / part).rglob("*.py"))
    assert paths
    assert not changes_the_digest(*paths)
