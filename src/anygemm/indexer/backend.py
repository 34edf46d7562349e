"""What a back end for logits answers: which problems it refuses, which operands it can load, and how it plans."""

import abc

from anygemm.core.views import View
from anygemm.indexer.problem import Logits, Problem
from anygemm.runtime.plan import Plan, Refusal


class LogitsBackend(abc.ABC):
    """It sees only problems with at least one query, head and key."""

    def refusal(self, problem: Problem) -> Refusal | None:
        """A paged cache is too large to copy, so one that the kernel cannot read in place must be refused here."""
        return None

    @abc.abstractmethod
    def can_load(self, data: View) -> bool:
        """Whether it reads these queries or unpaged keys in place. If not, they are copied into aligned rows first."""

    @abc.abstractmethod
    def plan_logits(self, plan: Plan, problem: Problem, logits: Logits) -> None: ...
