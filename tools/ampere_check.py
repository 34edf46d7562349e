"""Check with no GPU that SM80 and SM86 can run each kernel in records of `python -m benchmarks.race.as_sm80`.

`python tools/ampere_check.py RECORD ... --wheels WHEEL ...` needs the wheel of each vLLM that was recorded, and takes
others. A Triton kernel must compile and fit the card's shared memory. A native one must have code for the card.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget

import wheel_kernels
from anygemm.cli.prediction import plug_in_kernels
from anygemm.core.device import TARGETS
from anygemm.core.processes import default_workers, run_in_processes
from anygemm.models.rank import describe_model
from benchmarks.race import record
from compile_check import report
from wheel_kernels import family

CARDS = (TARGETS["sm80"], TARGETS["sm86"])
# A real card attends densely to short prompts, which the recorded engines do not. Heads are 192 wide, or GLM-5's 256.
DENSE_ATTENTION = (
    r"flash_fwd_kernel<Flash_fwd_kernel_traits<192,",
    r"flash_fwd_kernel<Flash_fwd_kernel_traits<256,",
    r"merge_attn_states_kernel<",
    r"gather_and_maybe_dequant_cache\w*<",
    r"cp_gather_cache\w*<",
    r"cp_gather_and_upconvert_fp8_kv_cache",
)
# torch and cuBLAS pick their kernels by the real card.
_LIBRARIES = re.compile(r"^Mem(cpy|set)|^memcpy|^memset|\bat::|at_cuda_detail::|cublas|nvjet_|_xmma_|cutlass_\d\d_")
_STUB = 1 / 4  # Code this much smaller than Hopper's has had its body compiled out.


def triton_fault(kernel, card):
    with tempfile.TemporaryDirectory() as folder, triton.knobs.cache.scope():
        triton.knobs.cache.dir = folder
        (source := Path(folder, "kernel.ttir")).write_text(kernel.ttir)
        try:
            compiled = triton.compile(str(source), GPUTarget("cuda", card.arch, card.warp_size), kernel.options)
        except Exception as error:  # noqa: BLE001 - each of the compiler's stages has its own.
            return f"{card.name}: {kernel.name} does not compile: {error}"
    if compiled.metadata.shared > card.shared_memory:
        return f"{card.name}: {kernel.name} takes {compiled.metadata.shared} bytes of shared memory"
    return None


def native_fault(name, sizes):
    """Code for SM80 also runs on SM86."""
    for card in CARDS:
        size = sizes.get(card.arch, sizes.get(80))
        if size is None:
            return f"{card.name}: there is no code for {name}"
        if size < _STUB * sizes.get(90, 0):
            return f"{card.name}: there is only a stub of {name}"
    return None


def own_kernels(config):
    """Tiles depend on the card, so these are all that the plug-in would compile on each."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = describe_model(folder)
    return {
        key: job for card in CARDS for layer in model.layers for key, job in plug_in_kernels(layer, model, card).items()
    }


def check_wheel(release, kernels, launched):
    """Another release may lack a kernel's exact name. Then each kernel of its family stands for it."""
    chosen, absent = launched & kernels.keys(), []
    for wanted in sorted(set(map(family, launched - chosen))):
        relatives = {name for name in kernels if family(name) == wanted}
        chosen |= relatives
        absent += [] if relatives else [wanted]
    faults = []
    for pattern in DENSE_ATTENTION:
        found = {name for name in kernels if re.search(pattern, name)}
        chosen |= found
        faults += [] if found else [f"no kernel matches {pattern}"]
    verdicts = [native_fault(name, kernels[name]) for name in sorted(chosen)]
    print(f"vLLM {release}: {verdicts.count(None)} of {len(chosen)} native kernels have code for both cards")
    if absent:
        print(f"vLLM {release} does not have {', '.join(absent)}")
    return [f"vLLM {release}: {fault}" for fault in (*faults, *filter(None, verdicts))]


def check_compiled(title, check, jobs):
    verdicts = [job.result() for job in run_in_processes(check, jobs, default_workers())]
    print(f"{title}: {verdicts.count(None)} of {len(jobs)} compile for their card and fit it", flush=True)
    return sorted(filter(None, verdicts))


def main(records, wheels):
    runs = [run for path in records for run in record.read(path).values()]
    paths = {wheel.name.split("-")[1]: wheel for wheel in wheels}
    if missing := {run.versions["vllm"] for run in runs} - paths.keys():
        sys.exit(f"the records need the wheel of vLLM {', '.join(sorted(missing))}")
    releases = {release: wheel_kernels.read(path) for release, path in paths.items()}
    ours = {
        key: job
        for config in {json.dumps(run.config) for run in runs}
        for key, job in own_kernels(json.loads(config)).items()
    }
    native, faults = set(), []
    for run in runs:
        compiled = {call.name for call, _ in ours.values()} | {kernel.name for kernel in run.triton_kernels}
        families = set(map(family, releases[run.versions["vllm"]]))
        others = set(run.launched) - compiled
        exact = others & releases[run.versions["vllm"]].keys()
        unplaced = {name for name in others - exact if not _LIBRARIES.search(name)}
        native |= exact | {name for name in unplaced if family(name) in families}
        faults += [f"nothing is known of {name}" for name in sorted(unplaced - native)]
        faults += [] if "sm_80" in run.torch_targets else ["torch has no code for SM80"]
    print(f"{len({name for run in runs for name in run.launched})} kernels were launched in {len(runs)} runs")
    for release, kernels in releases.items():
        faults += check_wheel(release, kernels, native)
    for release in sorted({run.versions["vllm"] for run in runs}):
        theirs = {repr(each): each for run in runs if run.versions["vllm"] == release for each in run.triton_kernels}
        jobs = [(kernel, card) for kernel in theirs.values() for card in CARDS]
        faults += check_compiled(f"vLLM {release}'s and Inductor's Triton kernels", triton_fault, jobs)
    faults += check_compiled("anygemm's kernels", report, list(ours.values()))
    print(*faults, f"Triton {triton.__version__}: {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("records", nargs="+", type=Path, metavar="RECORD")
    parser.add_argument("--wheels", nargs="+", type=Path, required=True, metavar="WHEEL")
    sys.exit(main(**vars(parser.parse_args())))
