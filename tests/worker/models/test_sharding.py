import torch
from hypothesis import given
from hypothesis import strategies as st

from shoal.engine.cache.kinds import attention_kind
from shoal.worker.models.block_map import BlockMap, Stored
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


@given(st.lists(st.tuples(st.sampled_from([None, 8]), st.integers(1, 3)), min_size=1, max_size=30))
def test_layers_of_any_widths_do_not_overlap_in_a_block(layers):
    stored = [Stored(width, has_values=width < 3) for _, width in layers]
    kinds = [attention_kind(window) for window, _ in layers]
    layout = CacheLayout.of(kinds, [each.elements for each in stored])
    block = BlockMap.of(layout, stored)
    pool = torch.zeros(block.planes, len(layout.groups), 4 * block.plane_width, dtype=torch.uint8)
    for index, each in enumerate(stored):
        cache, group = block.view(pool, index, 1, 4, torch.uint8), layout.group_of(index)
        assert layout.groups[group] == kinds[index]
        for part in (cache.keys, cache.values)[: 1 + each.has_values]:
            part[group] += 1
    assert (pool.max(), pool.sum()) == (1, 4 * sum(each.elements for each in stored))


def test_padding_spares_the_layers_that_keep_every_token():
    """These are Gemma 3 27B's. Blocks of 14 layers would waste little in all, but much here."""
    assert CacheLayout.of([attention_kind(1024)] * 52 + [attention_kind(None)] * 10).depth == 11


@given(st.lists(st.sampled_from([None, 8, 64]), min_size=1, max_size=60))
def test_each_layer_has_a_place_of_its_own_in_a_group_of_its_kind(windows):
    layout = CacheLayout.of([attention_kind(window) for window in windows])
    assert len(set(layout.places)) == len(windows)
    assert [layout.groups[group] for group, _ in layout.places] == [*map(attention_kind, windows)]
    assert all(index < layout.depth for _, index in layout.places)
    assert len(layout.groups) * layout.depth <= 1.15 * len(windows)
