"""Installing anygemm changes no `deep_gemm` that works."""

import shutil

import pytest

OTHER = {"deep_gemm/__init__.py": "from .utils import OWNER", "deep_gemm/utils.py": "OWNER = 'other'"}
WHO = "import deep_gemm; print(getattr(deep_gemm, 'OWNER', deep_gemm.__name__))"
DESCRIBE = """
    import sys
    from anygemm.engines.ownership import describe_owner
    print(describe_owner())
    assert not {"deep_gemm", "vllm", "aphrodite"} & sys.modules.keys()
"""

# The engines probe with find_spec, and fall back to their own copy on an ImportError and on nothing else.
ENGINE = """
    import importlib.util

    def choose():
        names = ["deep_gemm", f"{__name__}.third_party.deep_gemm"]
        assert any(importlib.util.find_spec(name) for name in names)
        try:
            return importlib.import_module(names[0]).__name__
        except ImportError:
            return importlib.import_module(names[1]).__name__
"""


def engine(name="vllm", bundled=""):
    files = {f"{name}/__init__.py": ENGINE, f"{name}/third_party/__init__.py": ""}
    return files if bundled is None else files | {f"{name}/third_party/deep_gemm/__init__.py": bundled}


def test_another_distribution_wins_and_keeps_its_files(empty, wheel):
    empty.write(OTHER)
    empty.install(wheel)
    assert empty.prints(WHO) == "other"
    assert empty.prints(DESCRIBE) == f"another distribution, at {empty.site / 'deep_gemm' / '__init__.py'}"
    empty.pip("uninstall", "--yes", "anygemm")
    assert {name: (empty.site / name).read_text() for name in OTHER} == OTHER


def test_a_distribution_later_on_the_path_wins(installed, tmp_path):
    installed.write(OTHER, tmp_path / "system")
    installed.write({"zzz.pth": str(tmp_path / "system")})
    assert installed.prints(WHO) == "other"
    assert installed.prints(WHO, ANYGEMM_REPLACE="1") == "anygemm.compat"


def test_a_distribution_that_does_not_import_is_passed_over(installed, tmp_path):
    installed.write(OTHER | {"deep_gemm/__init__.py": "from . import utils, missing_extension"}, tmp_path / "system")
    installed.write({"zzz.pth": str(tmp_path / "system")})
    done = installed.execute("import deep_gemm.utils; print(deep_gemm.__name__, deep_gemm.utils.align(5, 4))")
    assert (done.stdout.split(), "missing_extension" in done.stderr) == (["anygemm.compat", "8"], True)


def test_a_distribution_behind_an_import_hook_wins(installed, tmp_path):
    hook = f"""
        import sys
        from importlib.machinery import PathFinder

        class Finder:
            def find_spec(self, name, path=None, target=None):
                return PathFinder.find_spec(name, [{str(tmp_path / "checkout")!r}])

        sys.meta_path.append(Finder())
    """
    installed.write(OTHER, tmp_path / "checkout")
    installed.write({"editable_hook.py": hook, "editable.pth": "import editable_hook"})
    assert installed.prints(WHO) == "other"


def test_the_advised_path_replaces_another_distribution(installed):
    installed.write(OTHER)
    shim = str(installed.site / "anygemm" / "compat" / "shim")
    assert f"put {shim} on PYTHONPATH" in installed.prints(DESCRIBE, ANYGEMM_REPLACE="1")
    assert installed.prints(WHO, ANYGEMM_REPLACE="1", PYTHONPATH=shim) == "anygemm.compat"


def test_leftovers_and_a_second_shim_are_no_rivals(installed, tmp_path):
    installed.write({"deep_gemm/include/left.h": ""})
    second = shutil.copytree(installed.site / "anygemm", tmp_path / "second" / "anygemm")
    installed.write({"zzz.pth": str(second / "compat" / "shim")})
    assert installed.prints(WHO + "\nfrom anygemm.engines import ownership; print(ownership.describe_owner())") == (
        "anygemm.compat\nanygemm"
    )


@pytest.mark.parametrize("name", ["vllm", "aphrodite"])
def test_an_engine_keeps_its_working_copy_without_loading_anygemm(installed, name):
    installed.write(engine(name))
    script = f"import sys, {name}; print({name}.choose(), {name}.choose(), 'anygemm' in sys.modules)"
    assert installed.prints(script).split() == [f"{name}.third_party.deep_gemm"] * 2 + ["False"]


def test_a_bundled_copy_that_looks_for_deep_gemm_finds_none(installed):
    installed.write(engine(bundled="try:\n    import deep_gemm\nexcept ImportError:\n    print('none')"))
    assert installed.prints("import vllm; print(vllm.choose())").split() == ["none", "vllm.third_party.deep_gemm"]


def test_an_earlier_import_does_not_decide_for_the_engine(installed):
    installed.write(engine())
    script = WHO + "\nimport vllm; print(vllm.choose())"
    assert installed.prints(script).split() == ["anygemm.compat", "vllm.third_party.deep_gemm"]
    assert installed.prints(DESCRIBE).startswith("anygemm, except inside vllm,")


@pytest.mark.parametrize(
    ("name", "bundled", "cause"),
    [
        ("vllm", "import missing_extension", "missing_extension"),
        ("aphrodite", "raise RuntimeError('no CUDA home')", "no CUDA home"),
        ("vllm", None, None),
    ],
)
def test_anygemm_takes_over_from_a_broken_or_missing_copy(installed, name, bundled, cause):
    installed.write(engine(name, bundled))
    done = installed.execute(f"import {name}; print({name}.choose())")
    assert done.stdout.strip() == "anygemm.compat"
    assert cause in done.stderr if cause else "anygemm" not in done.stderr


def test_replace_takes_over_from_a_working_copy(installed):
    installed.write(engine(bundled="print('imported')"))
    assert installed.prints("import vllm; print(vllm.choose())", ANYGEMM_REPLACE="1") == "anygemm.compat"


def test_threads_that_import_at_once_all_get_the_functions(installed):
    script = """
        from concurrent.futures import ThreadPoolExecutor

        def use(_):
            import deep_gemm
            return deep_gemm.align(5, 4)

        print(list(ThreadPoolExecutor(4).map(use, range(4))))
    """
    assert installed.prints(script) == "[8, 8, 8, 8]"


def test_nobody_owns_the_name_without_an_install(empty, source):
    assert empty.prints(DESCRIBE, PYTHONPATH=str(source / "src")).startswith("nobody")
