"""One benchmark run: the libraries in it, and the measurement of each case."""

from collections.abc import Mapping, Sequence

import torch

import anygemm
from anygemm.bench import vllm_peers
from anygemm.bench.case import Case
from anygemm.bench.libraries import Library, why_unavailable
from anygemm.bench.limits import measure_limits
from anygemm.bench.report import Report, Result, Row, installed_version, summarize, triton_version
from anygemm.runtime.backends import describe_device


class Run:
    def __init__(
        self,
        families: Mapping[str, Sequence[Case]],
        ours: Sequence[Library],
        peers: Sequence[str],
        device: torch.device,
    ) -> None:
        self.device = device
        self.cases = [case for cases in families.values() for case in cases]
        pdl = ours[0].pdl
        wanted = [Library(kind, pdl) for kind in peers if any(case.admits(Library(kind)) for case in self.cases)]
        absent = {peer.name: reason for peer in wanted if (reason := why_unavailable(peer, device))}
        present = [peer for peer in wanted if peer.name not in absent]
        self.libraries = [*ours, *present]

        versions = {"anygemm": anygemm.__version__, "torch": str(torch.__version__), "Triton": triton_version()}
        for peer in present:
            if peer.kind == "deepgemm":
                versions[peer.name] = str(getattr(peer.module, "__version__", "of unknown version"))
            elif peer.kind in vllm_peers.NAMES:
                versions["vLLM"] = installed_version("vllm")
        names = [library.name for library in ours], [peer.name for peer in present]
        self.report = Report(describe_device(device).name, versions, pdl, *names, absent, None, [])

    def find_limits(self) -> None:
        if self.device.type == "cuda" and any(case.work for case in self.cases):
            self.report.limits = measure_limits(self.device)

    def measure(self, case: Case) -> Row:
        """A case that cannot run, as when it does not fit in memory, costs its own row only."""
        libraries = [library for library in self.libraries if case.admits(library)]
        try:
            torch.cuda.empty_cache()  # A capture cannot reclaim what earlier cases left cached.
            results = case.measure(libraries, self.device)
        except (RuntimeError, MemoryError) as error:
            results = dict.fromkeys(libraries, Result(problem=summarize(error)))
        limit = self.report.limits.microseconds(*case.work) if self.report.limits and case.work else None
        return Row(case.label, {library.name: results[library] for library in libraries}, limit, case.grown_from)
