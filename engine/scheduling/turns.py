"""The order of one step among several tenants. Within each, the policy's order stands."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from shoal.engine.scheduling.sequence import Account, Sequence


class Backlog(NamedTuple):
    """A tenant's sequences, from its first prompt on."""

    account: Account
    sequences: list[Sequence]
    num_tokens: int


def deal(wanting: Iterable[Sequence], step_tokens: int) -> tuple[list[Sequence], list[Backlog]]:
    """The decodes, taken from each tenant in turn, and then the backlogs, neediest first."""
    decodes: dict[Account, list[Sequence]] = defaultdict(list)
    queues: dict[Account, list[Sequence]] = {}
    for sequence in wanting:
        account = sequence.ticket.account
        if account in queues:
            queues[account].append(sequence)
        elif sequence.is_prefilling:
            queues[account] = [sequence]
        else:
            decodes[account].append(sequence)
    turns = [
        (position / account.share.weight, sequence.ticket.arrival, sequence.rank[-1], sequence)
        for account, own in decodes.items()
        for position, sequence in enumerate(own)
    ]
    backlogs = [
        Backlog(account, queue, sum(sequence.num_uncomputed for sequence in queue))
        for account, queue in queues.items()
    ]

    def finish(backlog: Backlog) -> tuple[float, int]:
        account, first = backlog.account, backlog.sequences[0]
        would_take = max(first.num_uncomputed, min(backlog.num_tokens, step_tokens))
        count = account.served + would_take / account.share.weight
        return count - account.share.head_start, first.ticket.arrival

    return [turn[-1] for turn in sorted(turns)], sorted(backlogs, key=finish)
