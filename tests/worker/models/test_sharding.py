from hypothesis import given
from hypothesis import strategies as st

from shoal.engine.cache.kinds import attention_kind
from shoal.worker.models.cache_layout import CacheLayout
from shoal.worker.models.sharding import split_heads, split_width


@given(st.integers(1, 12), st.integers(1, 8), st.data())
def test_each_query_head_sits_on_one_rank_with_its_kv_head(kv_heads, group, data):
    ranks = data.draw(st.integers(1, kv_heads * group))
    parts = split_heads(kv_heads * group, kv_heads, ranks)
    assert [head for part in parts for head in part.queries] == list(range(kv_heads * group))
    for part in parts:
        assert part.queries
        assert [part.kv[i] for i in part.kv_head_of] == [head // group for head in part.queries]
    assert sum(len(part.kv) for part in parts) == max(kv_heads, ranks)


@given(st.integers(16, 200_000), st.integers(1, 16))
def test_a_width_is_covered_once_and_nearly_evenly(width, ranks):
    parts = split_width(width, ranks)
    assert [part.start for part in parts] == [0, *(part.stop for part in parts[:-1])]
    assert parts[-1].stop == width
    assert all(0 < len(part) <= 1.125 * width / ranks + 1 for part in parts)


@given(st.lists(st.sampled_from([None, 8, 64]), min_size=1, max_size=60))
def test_each_layer_has_a_place_of_its_own_in_a_group_of_its_kind(windows):
    layout = CacheLayout.of([attention_kind(window) for window in windows])
    assert len(set(layout.places)) == len(windows)
    assert [layout.groups[group] for group, _ in layout.places] == [*map(attention_kind, windows)]
    assert all(index < layout.depth for _, index in layout.places)
    assert len(layout.groups) * layout.depth <= 1.15 * len(windows)
