"""Scheduling policies. A policy is a pair of sort keys; the lower key goes first."""

from typing import Any

from shoal.engine.scheduling.sequence import Ticket

# Waiting this long is worth one level of `priority`, so that no request starves.
STEPS_PER_LEVEL = 4096


class SchedulingPolicy:
    """First come, first served, with running decodes ahead of prompts. Subclass it for another."""

    def rank(self, ticket: Ticket) -> Any:
        """Asked once per request. Lower ranks are admitted first and preempted last.

        Equal ranks keep their order of arrival.
        """
        return ticket.priority * STEPS_PER_LEVEL + ticket.arrival_step

    def turn(self, rank: Any, prefilling: bool) -> Any:
        """Who gets a step's tokens first. Among prompts it must keep the order of `rank`."""
        return prefilling, rank


class PrefillFirst(SchedulingPolicy):
    """New prompts go ahead of running decodes: an earlier first token, and longer gaps."""

    def turn(self, rank: Any, prefilling: bool) -> Any:
        return not prefilling, rank


class Priority(SchedulingPolicy):
    """Rank alone decides, so an urgent prompt goes ahead of less urgent decodes."""

    def turn(self, rank: Any, prefilling: bool) -> Any:
        return rank


POLICIES: dict[str, type[SchedulingPolicy]] = {
    "fifo": SchedulingPolicy,
    "prefill-first": PrefillFirst,
    "priority": Priority,
}
