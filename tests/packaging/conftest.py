"""Real installations of the working tree, in throw-away environments that need no network."""

import compileall
import os
import shutil
import subprocess
import sys
import sysconfig
import textwrap
import venv
from importlib.metadata import distributions
from pathlib import Path

import pytest

from children import FEWER_COLLECTIONS

ROOT = Path(__file__).parents[2]
NOT_BORROWED = ("anygemm", "deep_gemm", "vllm", "aphrodite", "__pycache__")


def run(*command, cwd, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("ANYGEMM_", "PYTHON", "GIT_"))}
    done = subprocess.run(command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


class Environment:
    """A virtual environment that has the running interpreter's packages, but for those under test."""

    def __init__(self, folder, borrowed):
        venv.create(folder, symlinks=True)
        self.folder = folder
        self.python = folder / "bin" / "python"
        self.site = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
        self.write({"borrowed.pth": f"{borrowed}\n{FEWER_COLLECTIONS}"})

    def write(self, files, folder=None):
        for name, text in files.items():
            path = (folder or self.site) / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(textwrap.dedent(text))

    def pip(self, *arguments):
        self.run(self.python, "-m", "pip", "--isolated", "--disable-pip-version-check", *arguments)

    def install(self, *what):
        self.pip("install", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-compile", *what)

    def run(self, *command, **variables):
        return run(*command, cwd=self.folder, **variables)

    def execute(self, script, **variables):
        return self.run(self.python, "-c", textwrap.dedent(script), **variables)

    def prints(self, script, **variables):
        return self.execute(script, **variables).stdout.strip()


@pytest.fixture(scope="session")
def borrowed(tmp_path_factory):
    links = tmp_path_factory.mktemp("borrowed")
    for folder in map(Path, sys.path):
        if any(folder.glob("*.dist-info")):
            for entry in folder.iterdir():
                if not entry.name.startswith(NOT_BORROWED) and not (links / entry.name).exists():
                    (links / entry.name).symlink_to(entry.resolve())
    return links


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A copy of the working tree, so that no build writes into the real one."""
    for tool in ("build", "hatchling", "pip"):
        if not any(distributions(name=tool)):  # Importing pip would break setuptools, which Inductor needs.
            pytest.skip(f"needs {tool}")
    copy = tmp_path_factory.mktemp("source")
    for folder in ("src", "benchmarks"):  # The wheel must leave the second out.
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for path in [ROOT / "pyproject.toml", *ROOT.glob("*.md")]:
        shutil.copy(path, copy)
    return copy


@pytest.fixture(scope="session")
def wheel(source, borrowed, tmp_path_factory):
    """Built by way of the source distribution."""
    out = tmp_path_factory.mktemp("dist")
    builder = Environment(tmp_path_factory.mktemp("builder"), borrowed)
    builder.run(builder.python, "-m", "build", "--no-isolation", "--outdir", out, source)
    (path,) = out.glob("*.whl")
    return path


@pytest.fixture
def empty(tmp_path, borrowed):
    return Environment(tmp_path / "environment", borrowed)


@pytest.fixture(scope="session")
def original(borrowed, wheel, tmp_path_factory):
    environment = Environment(tmp_path_factory.mktemp("original"), borrowed)
    environment.install(wheel)
    compileall.compile_dir(environment.site, quiet=1)
    return environment


@pytest.fixture
def installed(empty, original):
    """A copy of one installation by pip, with its bytecode."""
    shutil.copytree(original.site, empty.site, dirs_exist_ok=True)
    command = Path(shutil.copy(original.folder / "bin" / "anygemm", empty.folder / "bin"))
    command.write_text(command.read_text().replace(str(original.folder), str(empty.folder)))
    return empty
