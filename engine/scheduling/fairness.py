"""Shares a replica among tenants, by the tokens that each has been served for its weight.

The counters are those of the Virtual Token Counter (Sheng et al., arXiv 2401.00588). Prompts are
ordered by the count that they would finish at, so equal ones run in turn and not all at once.
"""

from collections import defaultdict
from collections.abc import Iterable

from shoal.engine.scheduling.sequence import Account, Sequence, Ticket, by_rank
from shoal.engine.scheduling.step import Chunk

# A tenant gives up blocks only to one that would hold this many times less, lest they alternate.
_OVERDRAWN = 2


class Accounts:
    """One for each tenant that has a sequence here."""

    def __init__(self, max_running: int, pool_tokens: int, state_tokens: int = 0) -> None:
        """A sequence's recurrent state takes the room of `state_tokens`."""
        self._max_running = max_running
        self._pool_tokens, self._state_tokens = pool_tokens, state_tokens
        self._open: dict[str, Account] = {}
        self._total_weight = 0.0
        self._width = 0  # of every running request
        self._clock = 0.0  # what a tenant that always had work would have been served

    @property
    def are_several(self) -> bool:
        return len(self._open) > 1

    def join(self, ticket: Ticket, *, is_prompt: bool) -> None:
        """Count a new sequence."""
        share = ticket.share
        if share.name not in self._open:
            self._open[share.name] = Account(share)
            self._total_weight += share.weight
        ticket.account = account = self._open[share.name]
        account.num_sequences += 1
        if is_prompt and not account.has_backlog:  # idling earns no credit, and spare room no debt
            account.served, account.has_backlog = self._clock, True

    def leave(self, ticket: Ticket) -> None:
        account = ticket.account
        account.num_sequences -= 1
        if not account.num_sequences:
            del self._open[account.share.name]
            self._total_weight = self._total_weight - account.share.weight if self._open else 0.0

    def note_running(self, ticket: Ticket, change: int) -> None:
        """A request has started to hold blocks (1), or has stopped (-1)."""
        ticket.account.width += change * self._counted(ticket)
        self._width += change * self._counted(ticket)

    def note_backlogs(self, backlogged: Iterable[Account]) -> None:
        for account in self._open.values():
            account.has_backlog = False
        for account in (backlogged := list(backlogged)):
            account.has_backlog = True
        self._clock = max(self._clock, min((a.served for a in backlogged), default=0.0))

    def charge(self, chunks: list[Chunk]) -> None:
        if self.are_several:
            for chunk in chunks:
                encoded = chunk.sequence.attached_len if chunk.encode else 0
                self._charge(chunk.sequence.ticket.account, chunk.end - chunk.start + encoded)
        elif chunks:
            num_tokens = sum([chunk.end - chunk.start for chunk in chunks])
            self._charge(chunks[0].sequence.ticket.account, num_tokens)

    def _charge(self, account: Account, num_tokens: int) -> None:
        account.served += num_tokens / account.share.weight
        self._clock += num_tokens / self._total_weight

    def admits_width(self, ticket: Ticket) -> bool:
        """Whether a request's sequences may all start. Nobody's keep another's first ones out."""
        total = self._width + self._counted(ticket)
        if total <= self._max_running:
            return True
        if not self.are_several:
            return False
        return self.is_modest(ticket) or (
            not ticket.account.width and total <= 2 * self._max_running
        )

    def is_modest(self, ticket: Ticket) -> bool:
        """Whether its tenant would still have no more than its share of the places."""
        fair = self._max_running * ticket.share.weight / self._total_weight
        return ticket.account.width + self._counted(ticket) <= max(fair, 1)

    def _counted(self, ticket: Ticket) -> int:
        return min(ticket.width, self._max_running)

    def victim(self, needy: Sequence, running: Iterable[Sequence], step: int) -> Sequence | None:
        """Who gives `needy` its blocks: an overdrawn tenant, its own junior, or a later request.

        A tenant's most senior sequence yields only to an earlier one, so some request always ends.
        """
        held = _by_account(running)
        if victim := self._overdrawn(needy, held, step, frees_request=False):
            return victim
        own = [each for each in held.pop(needy.ticket.account, ()) if each is not needy]
        if own:
            juniors = [each for each in own if each.last_step != step and each.rank > needy.rank]
            return max(juniors, key=by_rank, default=None)
        later = (
            each
            for others in held.values()
            for each in others
            if each.last_step != step and each.ticket.arrival > needy.ticket.arrival
        )
        return max(later, key=lambda each: (each.ticket.arrival, each.rank), default=None)

    def overdrawn(
        self, needy: Sequence, running: Iterable[Sequence], step: int, *, frees_request: bool
    ) -> Sequence | None:
        """A junior of the tenant that holds most, if that is far more than `needy`'s would."""
        return self._overdrawn(needy, _by_account(running), step, frees_request=frees_request)

    def _overdrawn(
        self,
        needy: Sequence,
        held: dict[Account, list[Sequence]],
        step: int,
        *,
        frees_request: bool,
    ) -> Sequence | None:
        own = needy.ticket.account
        others = [each for account, each in held.items() if account is not own and len(each) > 1]
        if not others:
            return None
        heaviest = max(others, key=self._load)
        if self._load(heaviest) < _OVERDRAWN * self._load([*{*held.get(own, ()), needy}]):
            return None
        senior = min(heaviest, key=by_rank)
        spare = (
            each
            for each in heaviest
            if each.last_step != step
            and (each.ticket is not senior.ticket if frees_request else each is not senior)
        )
        return max(spare, key=by_rank, default=None)

    def _load(self, sequences: list[Sequence]) -> float:
        """A tenant's share of the places or of the pool, whichever is greater, for its weight."""
        tokens = sum(len(each.token_ids) + self._state_tokens for each in sequences)
        of_pool = tokens / self._pool_tokens
        return max(len(sequences) / self._max_running, of_pool) / sequences[0].ticket.share.weight


def _by_account(sequences: Iterable[Sequence]) -> dict[Account, list[Sequence]]:
    held = defaultdict(list)
    for sequence in sequences:
        held[sequence.ticket.account].append(sequence)
    return held
