"""Stands in for the ranks' KV. Each slot remembers everything that went into computing it."""

from collections import Counter
from itertools import accumulate

from shoal.engine.cache.kinds import Cross, State
from shoal.engine.plan import NO_BLOCK


class PagedMemory:
    def __init__(self, capacity):
        self.capacity = capacity
        self.slots = {}

    def run(self, plan, last_sampled=()):
        """For each scored row, a digest of all the KV that the row attends to."""
        capacity, size = self.capacity, self.capacity.block_size
        assert len(plan.token_ids) + len(plan.attached_ids) <= capacity.max_batch_tokens
        assert len(plan.scored_rows) <= capacity.max_scored_rows
        assert not set(plan.copies[:, 0]) & set(plan.copies[:, 1])
        for source, target in plan.copies.tolist():
            for offset in range(size):
                self.slots[target, offset] = self.slots.get((source, offset))
        self._written = set()
        tokens = [t if t >= 0 else last_sampled[-1 - t] for t in plan.token_ids.tolist()]
        digests, read_by, written_by = [], {}, {}
        for s in range(len(plan.context_lens)):
            tables = [plan.block_ids[start:].tolist() for start in plan.table_starts[:, s]]
            attached_len = int(plan.attached_lens[s]) if len(plan.attached_lens) else 0
            if attached_len:
                source = plan.attached_ids[plan.attached_starts[s] : plan.attached_starts[s + 1]]
                for position, token in enumerate(source.tolist()):
                    self._write(tables[-1], position, token)
            rows, state = range(plan.query_starts[s], plan.query_starts[s + 1]), 0
            if capacity.state_blocks and plan.positions[rows[0]]:
                blocks = tables[-1][: capacity.state_blocks]
                (state,) = {self.slots[block, offset] for block in blocks for offset in range(size)}
                read_by.update({(block, s): None for block in blocks})
            for row in rows:
                token = tokens[row]
                if capacity.state_blocks:
                    token = state = hash((state, token))
                    if (slot := plan.state_slots[row]) >= 0:
                        blocks = plan.block_ids[slot : slot + capacity.state_blocks].tolist()
                        written_by.update(dict.fromkeys(blocks, s))
                        for position in range(len(blocks) * size):
                            self._write(blocks, position, state)
                digests.append(self._attend(tables, int(plan.positions[row]), token, attached_len))
        assert all(written_by.get(block, s) == s for block, s in read_by), "a race for a state"
        return [digests[row] for row in plan.scored_rows]

    def _attend(self, tables, position, token, attached_len):
        digest = token
        for group, table in reversed(list(zip(self.capacity.groups, tables, strict=True))):
            if isinstance(group, State):
                continue
            if isinstance(group, Cross):
                visible = range(attached_len)
            else:
                self._write(table, position, digest)
                visible = range(max(0, position + 1 - getattr(group, "size", 10**9)), position + 1)
            digest = hash((digest, *(self.slots[self._slot(table, p)] for p in visible)))
        return digest

    def _slot(self, table, position):
        index, offset = divmod(position, self.capacity.block_size)
        assert table[index] != NO_BLOCK
        return table[index], offset

    def _write(self, table, position, value):
        slot = self._slot(table, position)
        assert slot not in self._written, "two tokens of one step write to the same slot"
        self._written.add(slot)
        self.slots[slot] = value


def expected_digest(groups, token_ids, attached_ids=()):
    """What `PagedMemory` must give for the last token, worked out with no pages."""
    digests = list(token_ids)
    for group in reversed(groups):
        if isinstance(group, Cross):
            digests = [hash((digest, *attached_ids)) for digest in digests]
        elif isinstance(group, State):
            digests = [*accumulate(digests, lambda *pair: hash(pair), initial=0)][1:]
        else:
            window = getattr(group, "size", len(digests))
            digests = [
                hash((digest, *digests[max(0, p + 1 - window) : p + 1]))
                for p, digest in enumerate(digests)
            ]
    return digests[-1]


def check_integrity(scheduler):
    pool = scheduler.cache.pool
    pool.check()
    held = Counter(b for s in scheduler.running for t in s.tables for b in t if b != NO_BLOCK)
    held.update(state for s in scheduler.running for state in s.states.values())
    assert held == {block: count for block, count in enumerate(pool.ref_counts) if count}
    assert not any(sequence.tables or sequence.states for sequence in scheduler.waiting)
    assert scheduler.num_running_requests == len({s.ticket for s in scheduler.running})
