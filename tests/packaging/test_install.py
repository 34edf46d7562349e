import email
import shutil
import zipfile

import pytest

import anygemm

USE = """
    import importlib.util, sys
    assert importlib.util.find_spec("deep_gemm") is not None
    from deep_gemm.utils.layout import get_mn_major_tma_aligned_tensor
    import deep_gemm, deep_gemm.utils.math, anygemm.compat, torch

    assert deep_gemm is anygemm.compat
    assert not hasattr(deep_gemm, "fp4_fp4_mega_moe")
    for name in "utils utils.layout utils.math utils.dist legacy testing testing.bench mega _C".split():
        assert importlib.import_module(f"deep_gemm.{name}") is sys.modules[f"anygemm.compat.{name}"]
    a = deep_gemm.utils.math.per_token_cast_to_fp8(torch.ones(2, 128), use_ue8m0=True)
    d = torch.empty(2, 2)
    deep_gemm.fp8_gemm_nt((a[0], get_mn_major_tma_aligned_tensor(a[1])), a, d)
    assert d.tolist() == [[128, 128], [128, 128]]
    print(anygemm.__file__)
"""


def assert_works(environment, location):
    assert environment.prints(USE) == str(location / "anygemm" / "__init__.py")
    assert "doctor" in environment.run(environment.folder / "bin" / "anygemm", "--help").stdout


def test_a_wheel_works_and_uninstalls_cleanly(empty, wheel):
    empty.install(wheel)
    assert_works(empty, empty.site)
    empty.pip("uninstall", "--yes", "anygemm")
    assert [path.name for path in empty.site.iterdir()] == ["borrowed.pth"]


@pytest.mark.skipif(shutil.which("git") is None, reason="needs git")
def test_a_git_url_works(empty, source, tmp_path):
    repository = shutil.copytree(source, tmp_path / "repository")
    git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        empty.run(*git, *command)
    empty.install(f"git+{repository.as_uri()}")
    assert_works(empty, empty.site)


def test_an_editable_install_works(empty, source):
    empty.install("--editable", source)
    assert_works(empty, source / "src")


def test_the_wheel_is_pure_python_and_claims_only_its_own_names(wheel):
    assert wheel.name == f"anygemm-{anygemm.__version__}-py3-none-any.whl"
    info = f"anygemm-{anygemm.__version__}.dist-info"
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert archive.read("zz_anygemm.pth") == b"anygemm/compat/shim\n"
        requirements = email.message_from_bytes(archive.read(f"{info}/METADATA")).get_all("Requires-Dist")
    assert {name.partition("/")[0] for name in names} == {"anygemm", "zz_anygemm.pth", info}
    assert {name for name in names if name.startswith("anygemm/") and not name.endswith(".py")} == {
        "anygemm/engines/transformers/hub_kernel/metadata.json",
        "anygemm/engines/transformers/placeholder_toolkit/bin/nvcc",
        "anygemm/engines/transformers/placeholder_toolkit/version.json",
        "anygemm/engines/vllm/entry_point/anygemm_run-0.dist-info/METADATA",
        "anygemm/engines/vllm/entry_point/anygemm_run-0.dist-info/entry_points.txt",
        "anygemm/py.typed",
    }
    always = [requirement.partition(";")[0] for requirement in requirements if "extra ==" not in requirement]
    assert "torch>=2.11" in always
    assert [each for each in always if "<" in each or "==" in each or each.startswith("triton")] == []


def test_importing_loads_no_compiler_or_driver_and_survives_a_fork(installed):
    script = """
        import os, sys, torch
        before = set(sys.modules)
        import anygemm, deep_gemm
        deep_gemm.set_pdl(True)
        deep_gemm.get_mk_alignment_for_contiguous_layout()
        heavy = ("triton", "cuda", "typer", "rich", "matplotlib")
        print([name for name in sys.modules.keys() - before if name.partition(".")[0] in heavy])
        print(torch.cuda.is_initialized(), flush=True)

        if os.fork() == 0:
            x = torch.ones(2, 128, device="cuda" if torch.cuda.is_available() else "cpu")
            a, d = deep_gemm.per_token_cast_to_fp8(x, use_ue8m0=True), torch.empty(2, 2, device=x.device)
            deep_gemm.fp8_gemm_nt(a, a, d)
            print(d.sum().item(), flush=True)
            os._exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert installed.prints(script, TRITON_INTERPRET="0").splitlines() == ["[]", "False", "512.0"]
