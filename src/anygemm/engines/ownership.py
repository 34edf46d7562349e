"""Decides which package answers `import deep_gemm`, so that installing anygemm changes no engine that works.

Another distribution, or an engine's bundled copy, is preferred if it imports, unless ANYGEMM_REPLACE=1 is set.
The shim loads this file by its path. It imports the standard library only, and so not the engines' records either:
stepping aside must not depend on anygemm or torch being importable.
"""

import importlib
import importlib.util
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

NAME = "deep_gemm"
# Each of these imports `deep_gemm` first, and its own `third_party.deep_gemm` only on an ImportError.
BUNDLING_ENGINES = ("vllm", "aphrodite")
SHIM_FOLDER = Path(__file__).parents[1] / "compat" / "shim"

_COMPAT = "anygemm.compat"


def describe_owner() -> str:
    """Say in one line who answers `import deep_gemm` in this environment, without importing any candidate."""
    first, other = next(_candidates(sys.path), None), _other_distribution()
    if first is None:
        return f"nobody: anygemm's shim is not on the path (install anygemm with pip, or add {SHIM_FOLDER})"
    if _replace_requested():
        if _is_shim(first):
            return "anygemm, as ANYGEMM_REPLACE=1 asks"
        remedy = f"use `anygemm run`, uninstall it, or put {SHIM_FOLDER} on PYTHONPATH"
        return f"another distribution, at {first.origin}, which is found before ANYGEMM_REPLACE=1 is read ({remedy})"
    if other is not None:
        return f"another distribution, at {other.origin}"
    if engines := _engines_with_a_bundled_copy():
        return f"anygemm, except inside {' and '.join(engines)}, where a bundled copy that imports comes first"
    return "anygemm"


def hand_over() -> ModuleType:
    """Put the chosen `deep_gemm` into `sys.modules` in place of the shim, or make an engine use its copy."""
    if not _replace_requested():
        # The shim is last in its own site folder only: system packages and editable installs may follow it.
        if (other := _other_distribution()) is not None and _imports_in_our_place(other):
            return sys.modules[NAME]
        for engine in BUNDLING_ENGINES:
            if sys.modules.get(engine) is not None and _bundled_copy_imports(engine):
                message = f"anygemm leaves {NAME} to the copy that {engine} bundles; ANYGEMM_REPLACE=1 overrides this"
                raise ModuleNotFoundError(message, name=NAME)
        if _engines_with_a_bundled_copy() and not any(hasattr(finder, "watches_engines") for finder in sys.meta_path):
            sys.meta_path.insert(0, _EngineWatcher())
    adopt_own_package()
    compat = importlib.import_module(_COMPAT)
    sys.modules.update(_aliases())
    return compat


def _imports_in_our_place(other: ModuleSpec) -> bool:
    assert other.loader is not None
    shim = sys.modules[NAME]
    try:
        module = sys.modules[NAME] = importlib.util.module_from_spec(other)
        other.loader.exec_module(module)
    except Exception as error:  # noqa: BLE001 - a broken native build raises anything.
        logging.getLogger("anygemm").warning("%s does not import (%r), so it is passed over", other.origin, error)
        for name in [name for name in sys.modules if name.startswith(f"{NAME}.")]:
            del sys.modules[name]
        sys.modules[NAME] = shim
        return False
    return True


def adopt_own_package() -> None:
    """`anygemm run` may start another environment's Python, which has the shim on its path but not the package."""
    installed = importlib.util.find_spec("anygemm")
    if installed is None or installed.origin is None:
        sys.meta_path.insert(0, _OwnPackageFinder())


class _OwnPackageFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [str(SHIM_FOLDER.parents[2])]) if name == "anygemm" else None


class _EngineWatcher:
    """Drops our `deep_gemm` from `sys.modules` when an engine is imported later, so that the shim runs again."""

    watches_engines = True  # Each run of the shim has its own copy of this class, so `isinstance` cannot tell.

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> None:
        if name in BUNDLING_ENGINES:
            for alias, module in _aliases().items():
                if sys.modules.get(alias) is module:
                    del sys.modules[alias]


def _aliases() -> dict[str, ModuleType]:
    """`anygemm.compat` and its submodules, under DeepGEMM's names."""
    ours = {name: module for name, module in sys.modules.copy().items() if f"{name}.".startswith(f"{_COMPAT}.")}
    return {NAME + name.removeprefix(_COMPAT): module for name, module in ours.items()}


def _replace_requested() -> bool:
    return os.environ.get("ANYGEMM_REPLACE", "").strip().lower() in ("1", "true", "yes", "y", "on")


def _candidates(path: Sequence[str]) -> Iterator[ModuleSpec]:
    """Each import finder's `deep_gemm`, in order. A folder with no `__init__.py` is left over from an uninstall."""
    for finder in sys.meta_path:
        if hasattr(finder, "find_spec"):
            spec = finder.find_spec(NAME, path if finder is PathFinder else None)
            if spec is not None and spec.origin is not None:
                yield spec


def _other_distribution() -> ModuleSpec | None:
    path = [folder for folder in sys.path if not _is_shim_folder(Path(str(folder)))]
    return next((spec for spec in _candidates(path) if not _is_shim(spec)), None)


def _is_shim(spec: ModuleSpec) -> bool:
    return _is_shim_folder(Path(str(spec.origin)).parent.parent)


def _is_shim_folder(folder: Path) -> bool:
    """By name, so that the shims of two installations do not hand over to each other."""
    return folder.parts[-3:] == ("anygemm", "compat", "shim")


def _engines_with_a_bundled_copy() -> list[str]:
    return [
        engine
        for engine in BUNDLING_ENGINES
        if any((path / "third_party" / NAME).is_dir() for path in _folders(engine))
    ]


def _folders(package: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(package)
    except ValueError:  # Something put a module with no spec into `sys.modules`.
        return []
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _bundled_copy_imports(engine: str) -> bool:
    bundled = f"{engine}.third_party.{NAME}"
    shim = sys.modules[NAME]
    # If the copy looks for `deep_gemm` itself, it must find what it would without us.
    sys.modules[NAME] = None  # type: ignore[assignment]
    try:
        importlib.import_module(bundled)
    except Exception as error:  # noqa: BLE001 - a broken native build raises anything.
        is_absent = isinstance(error, ModuleNotFoundError) and f"{bundled}.".startswith(f"{error.name}.")
        if not is_absent:
            logging.getLogger("anygemm").warning("%s does not import (%r), so anygemm takes its place", bundled, error)
        return False
    finally:
        sys.modules[NAME] = shim
    return True
