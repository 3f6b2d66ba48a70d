"""One step while it is being filled, where several tenants compete for it."""

from collections.abc import Iterable

from shoal.engine.cache.paged_cache import PrefixHit
from shoal.engine.scheduling.filling import Filling
from shoal.engine.scheduling.roster import Roster
from shoal.engine.scheduling.sequence import Account, Sequence, Ticket
from shoal.engine.scheduling.turns import Backlog, deal


class FairFilling(Filling):
    def __init__(self, roster: Roster) -> None:
        super().__init__(roster)
        self.held_up: set[Account] = set()  # by a request with too many sequences
        self.prefills: list[Sequence] = []  # that are part-way through

    def fill(self, wanting: Iterable[Sequence]) -> None:
        decodes, backlogs = deal(wanting, self.tokens_left)
        self._accounts.note_backlogs(backlog.account for backlog in backlogs)
        upcoming = iter(decodes)
        self.prefills = (
            [each for each in self._roster.running if each.is_prefilling] if backlogs else []
        )
        may_start = (b for b in backlogs if not self._is_too_wide(b.sequences[0].ticket))
        if neediest := next(may_start, None):
            self._make_room(neediest.sequences[0])
            # However many decodes there are, they leave the neediest prompt room to start.
            tokens = min(neediest.num_tokens, self.tokens_left // 2)
            rows = min(1, self.rows_left // 2)
            self.tokens_left, self.rows_left = self.tokens_left - tokens, self.rows_left - rows
            while not self.is_full and (decode := next(upcoming, None)):
                super().fill([decode])
            self.tokens_left, self.rows_left = self.tokens_left + tokens, self.rows_left + rows
            self._fill_backlogs(backlogs)
        super().fill(upcoming)
        if not neediest:  # they may still have running sequences behind their first
            self._fill_backlogs(backlogs)

    def _fill_backlogs(self, backlogs: list[Backlog]) -> None:
        has_first_token = False
        for _, sequences, num_tokens in backlogs:
            if self.is_full:
                break
            if has_first_token and self.admitting:
                # That token does not wait for another tenant's prompts, unless they end too.
                if not (first := sequences[0]).tables:
                    num_tokens -= first.num_uncomputed
                    self._roster.look_up(first)
                    num_tokens += first.num_uncomputed
                self.admitting = num_tokens <= self.tokens_left
            if has_first_token and num_tokens > self.tokens_left:
                sequences = [each for each in sequences if not each.is_prefilling]
            planned = len(self.chunks)
            super().fill(sequences)
            has_first_token |= any(chunk.num_scored for chunk in self.chunks[planned:])

    def _make_room(self, needy: Sequence) -> None:
        """Before anything is planned, take the place or blocks that `needy` lacks from a flood."""
        if needy.tables or not self._has_features(needy):
            return
        while not self._has_room(needy, self._roster.look_up(needy)):
            victim = self._accounts.overdrawn(
                needy,
                self._roster.running,
                self._roster.num_steps,
                frees_request=self._roster.lacks_place(needy.ticket),
            )
            if victim is None:
                return
            self._roster.preempt(victim)

    def _insist_on(self, sequence: Sequence) -> None:
        self.held_up.clear()
        super()._insist_on(sequence)

    def _admit(self, sequence: Sequence) -> None:
        if sequence.attached_len < self.tokens_left and self._must_wait_for_width(sequence.ticket):
            self.held_up.add(sequence.ticket.account)
        else:
            super()._admit(sequence)

    def _must_wait_for_width(self, ticket: Ticket) -> bool:
        """Only another tenant's modest request overtakes one that waits for room for its width."""
        if ticket.num_running:
            return False
        if ticket.account in self.held_up or self._is_too_wide(ticket):
            return True
        return bool(self.held_up) and ticket.width > 1 and not self._accounts.is_modest(ticket)

    def _is_on_its_way(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Another tenant's prompt may have its turn later in this step."""
        index = hit.num_blocks
        return super()._is_on_its_way(sequence, hit) or any(
            other.tables
            and other.ticket.account is not sequence.ticket.account
            and other.num_computed // self._capacity.block_size <= index
            and self._cache.hashes(other, index, index + 1) == [hit.next_hash]
            for other in self.prefills
        )

    def _promised_blocks(self) -> int:
        blocks_for = self._capacity.blocks_for
        started = (each for each in self.prefills if each.tables)
        return sum(
            blocks_for(len(each.token_ids)) - blocks_for(each.num_computed) for each in started
        )
