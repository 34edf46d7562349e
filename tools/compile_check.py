"""Compile each kernel's variants with no GPU: `python tools/compile_check.py [--half 0|1] [PORTABLE TARGET ...]`.

Fails if one does not compile or fit its GPU's shared memory, or if a Hopper kernel spills a register.
The Hopper GEMMs must also have MMAs, which in the weight-only ones must not be serialised.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile

import triton

import anygemm
from anygemm.core.processes import default_workers, run_in_processes
from anygemm.runtime import compiler
from variants import PORTABLE_TARGETS, kernels


def dump(code, option):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(code)
        file.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, option, file.name], text=True)


def spilled_bytes(code):
    return int(re.search(r"STACK:(\d+)", dump(code, "-res-usage"))[1])


def is_serialised(binary):
    """Where ptxas cannot place the registers of MMAs in flight, it makes each one a group and waits for it."""
    has_groups = binary.ptx.count("wgmma.mma_async") > binary.ptx.count("wgmma.commit_group")
    return has_groups and all("gsb0" in line for line in dump(binary.code, "-sass").splitlines() if "GMMA" in line)


def fault(call, device):
    try:
        binary = compiler.compile_call(call, device)
    except anygemm.KernelError as error:
        return str(error)
    if call.shared_memory > device.shared_memory:
        return f"takes {call.shared_memory} bytes of shared memory"
    if call.name.startswith("hopper") and (spilled := spilled_bytes(binary.code)):
        return f"spills {spilled} bytes"
    if "EPILOGUE" in call.constants and "wgmma.mma_async" not in binary.ptx:  # As when a loop can never run.
        return "has no MMA"
    is_at_risk = call.constants.get("EPILOGUE") == "store_weight_only"  # Disassembling all would add a minute.
    return "has its MMAs serialised" if is_at_risk and is_serialised(binary) else None


def report(call, device):
    found = fault(call, device)
    return found and f"{device.name}: {call.name} ({call.summary}; {call.constants}): {found}"


def half_of_hopper(calls, half):
    """Every second variant of each Hopper kernel and epilogue, so that both halves have all of those."""
    hopper = sorted((each for each in calls if each[0].name.startswith("hopper")), key=lambda each: _family(each[0]))
    return [each for each in calls if not each[0].name.startswith("hopper")] + hopper[half::2]


def _family(call):
    return call.name, call.constants.get("EPILOGUE", "")


def main(targets, half):
    calls = kernels(targets) if half is None else half_of_hopper(kernels(targets), half)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ANYGEMM_CACHE_DIR"] = cache
        faults = [job.result() for job in run_in_processes(report, calls, default_workers())]
    for found in sorted(filter(None, faults)):
        print(found)
    print(f"Triton {triton.__version__}: {faults.count(None)} of {len(calls)} kernels are sound")
    return 1 if any(faults) else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", default=PORTABLE_TARGETS)
    parser.add_argument("--half", type=int, choices=(0, 1), help="Compile only this half of the Hopper variants.")
    sys.exit(main(**vars(parser.parse_args())))
