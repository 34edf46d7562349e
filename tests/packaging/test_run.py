"""`anygemm run` from a real installation."""

import signal
import subprocess
import sys

import pytest

RIVALS = {"deep_gemm/__init__.py": "", "vllm/__init__.py": "", "vllm/third_party/deep_gemm/__init__.py": ""}
SERVER = """
    import multiprocessing, os, runpy

    def work():
        import vllm, deep_gemm
        hub_kernel = runpy.run_path(os.environ["LOCAL_KERNELS"].partition("=")[2] + "/__init__.py")
        assert hub_kernel["__getattr__"]("fp8_fp4_gemm_nt") is deep_gemm.fp8_fp4_gemm_nt
        print(deep_gemm.__file__)

    if __name__ == "__main__":
        multiprocessing.get_context("spawn").Process(target=work).start()
"""


def test_a_worker_in_another_environment_gets_ours_ahead_of_every_rival(installed, borrowed, tmp_path):
    engine = type(installed)(tmp_path / "engine", borrowed)
    engine.write(RIVALS)
    engine.write(RIVALS, tmp_path / "on_the_path")
    engine.write({"serve.py": SERVER}, tmp_path)
    command = installed.folder / "bin" / "anygemm", "run", "--", engine.python, tmp_path / "serve.py"
    done = installed.run(*command, PYTHONPATH=str(tmp_path / "on_the_path"), ANYGEMM_REPLACE="1")
    assert done.stdout == f"{installed.site / 'anygemm' / 'compat' / '__init__.py'}\n", done.stderr


def test_installed_and_not_turned_on_the_entry_point_imports_nothing(installed):
    script = """
        import sys
        from importlib.metadata import entry_points
        (entry,) = entry_points(group="vllm.general_plugins", name="anygemm")
        entry.load()()
        print(sorted({"anygemm", "torch", "vllm"} & sys.modules.keys()))
    """
    assert installed.prints(script) == "[]"


def test_the_command_has_our_process_with_its_input_and_default_signals():
    command = sys.executable, "-m", "anygemm", "run", "--", "sh", "-c", 'read word; echo "$word" $$; kill -PIPE $$'
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.communicate("hello\n", timeout=120)[0] == f"hello {process.pid}\n"
    assert process.returncode == -signal.SIGPIPE


@pytest.mark.parametrize("redirection", ["2>&-", "2>/dev/full"])
def test_the_command_gets_its_words_and_gives_its_status_with_nowhere_to_log(redirection):
    words = ["a b", "", "$HOME", "'*\""]
    command = sys.executable, "-m", "anygemm", "run", "--", "sh", "-c", 'printf "%s\\n" "$@"; exit 7', "sh", *words
    done = subprocess.run(["sh", "-c", f'"$@" {redirection}', "sh", *command], stdout=subprocess.PIPE, check=False)
    assert (done.returncode, done.stdout.decode().splitlines()) == (7, words)
