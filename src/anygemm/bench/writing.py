"""The base class of products that write or add to a given output, and take the same inputs in every library."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar, Protocol

import torch

from anygemm.bench.case import Case, Trial, output_rotation, race_trials, writing_trial
from anygemm.bench.libraries import Library
from anygemm.bench.report import Result
from anygemm.bench.timing import Call, rotation

_INITIAL_VALUE = 3.0  # What an output holds before the checked replay adds to it.


class Expected(Protocol):
    def worst_error(self, outputs: Sequence[torch.Tensor]) -> float: ...


class WritingCase(Case):
    accumulates: ClassVar[bool] = False

    @abc.abstractmethod
    def operands(self, device: torch.device) -> list[torch.Tensor]: ...

    @abc.abstractmethod
    def output(self, device: torch.device) -> torch.Tensor: ...

    @abc.abstractmethod
    def bind(self, library: Library, operands: Sequence[torch.Tensor], out: torch.Tensor) -> Call:
        """The library's public call."""

    @abc.abstractmethod
    def expected(self, operands: Sequence[torch.Tensor]) -> Expected: ...

    def call_once(self, library: Library, device: torch.device) -> None:
        self.bind(library, self.operands(device), self.output(device))()

    def measure(self, libraries: Sequence[Library], device: torch.device) -> dict[Library, Result]:
        operands = self.operands(device)
        sets = rotation(operands)
        outputs = output_rotation(self.output(device), len(sets))
        expected = functools.cache(lambda: self.expected(operands))  # Not before the timing.
        trial = _accumulating_trial if self.accumulates else writing_trial

        def prepare(library: Library) -> Trial:
            bind = functools.partial(self.bind, library)
            return trial(bind, sets, outputs, lambda written: expected().worst_error(written))

        return race_trials(libraries, prepare, device)


def _accumulating_trial(
    bind: Callable[[Sequence[torch.Tensor], torch.Tensor], Call],
    sets: Sequence[Sequence[torch.Tensor]],
    outputs: Sequence[torch.Tensor],
    worst_error: Callable[[Sequence[torch.Tensor]], float],
) -> Trial:
    for out in outputs:
        out.fill_(_INITIAL_VALUE)

    def check(replay: Call) -> float:
        for out in outputs:
            out.fill_(_INITIAL_VALUE)
        replay()
        for index, out in enumerate(outputs):
            out.sub_(_INITIAL_VALUE).div_(
                len(sets[index :: len(outputs)])
            )  # Each of those calls added the same product.
        return worst_error(outputs)

    return Trial([bind(inputs, outputs[index % len(outputs)]) for index, inputs in enumerate(sets)], check)
