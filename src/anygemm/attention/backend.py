"""What an attention back end answers: which problems it refuses, and how it plans."""

import abc

from anygemm.attention.problem import Problem
from anygemm.core.views import View
from anygemm.runtime.plan import Plan, Refusal


class AttentionBackend(abc.ABC):
    def refusal(self, problem: Problem) -> Refusal | None:
        """The cache is too large to copy, so a format or layout that it cannot read in place must be refused here."""
        return None

    def reads_parts(self, first: View, tail: View) -> bool:
        """Whether it takes queries in these two parts, for a problem that it has not refused. Else they are joined."""
        return False

    @abc.abstractmethod
    def plan_attention(self, plan: Plan, problem: Problem) -> None:
        """For a problem with at least one token and head, and in each list at least one index and slot."""
