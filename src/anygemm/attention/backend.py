"""What an attention back end answers: which problems it refuses, and how it plans."""

import abc

from anygemm.attention.problem import Problem
from anygemm.runtime.plan import Plan, Refusal


class AttentionBackend(abc.ABC):
    def refusal(self, problem: Problem) -> Refusal | None:
        """The cache is too large to copy, so a format or layout that it cannot read in place must be refused here."""
        return None

    @abc.abstractmethod
    def plan_attention(self, plan: Plan, problem: Problem) -> None:
        """For a problem with at least one token and head, and in each list at least one index and slot."""
