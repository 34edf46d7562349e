"""Gather the kernel variants that the back ends list, each in the `variants.py` of its folder."""

import importlib
from pathlib import Path

import anygemm
from anygemm.core import settings
from anygemm.core.backends import BACKENDS
from anygemm.core.device import TARGETS
from anygemm.runtime import compiler
from anygemm.runtime.kernels import KernelCall
from anygemm.runtime.operation import record_plans

PORTABLE_TARGETS = ("sm80", "sm89", "sm90", "sm100", "sm120", "gfx942")
PACKAGE = Path(anygemm.__file__).parent


def kernels(portable_targets):
    """Each distinct kernel call with its device. A tuned back end's are for the GPUs that it is tuned for."""
    found = {}
    for path in sorted(PACKAGE.rglob("backends/*/variants.py")):
        module = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))
        backend = BACKENDS[path.parent.name]
        for target in [f"sm{arch}" for arch in backend.tuned_for] or portable_targets:
            device = TARGETS[target]
            with settings.scoped(target=device, backend=backend.name, arch=None), record_plans() as plans:
                for call in module.calls(device):
                    call()
            steps = [step for plan in plans for step in plan.steps if isinstance(step, KernelCall)]
            found |= {compiler.variant(step, device): (step, device) for step in steps}
    return list(found.values())
