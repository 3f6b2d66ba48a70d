from itertools import takewhile

from hypothesis import given
from hypothesis import strategies as st

from shoal.cluster.routing.prefix_index import PrefixIndex

SLOTS = (0, 1, 7, 8, 70)
paths = st.text("ab", max_size=7)
actions = st.tuples(st.sampled_from(["add", "evict", "forget"]), st.sampled_from(SLOTS), paths)


def chain(path):
    return [path[:end].encode() for end in range(1, len(path) + 1)]


@given(st.lists(actions, max_size=30), paths)
def test_a_match_equals_a_walk_through_each_cache(history, prompt):
    index, caches = PrefixIndex(), {slot: set() for slot in SLOTS}
    for action, slot, path in history:
        if action == "add":
            index.update(slot, chain(path), [])
            caches[slot] |= set(chain(path))
        elif action == "evict":
            tails = {name for name in caches[slot] if name.startswith(path.encode())}
            index.update(slot, [], [*tails, b"never added"])
            caches[slot] -= tails
        else:
            index.forget(slot)
            caches[slot] = set()

    depths = index.match(chain(prompt), 71)

    for slot, cache in caches.items():
        assert depths[slot] == len(list(takewhile(cache.__contains__, chain(prompt))))
    assert depths.sum() == depths[list(SLOTS)].sum()
    assert len(index._holders) == len(set().union(*caches.values()))
