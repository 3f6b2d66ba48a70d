from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal.engine.cache.kinds import FULL, Cross, Window
from shoal.engine.cache.memory_plan import GIB, CacheShape, Footprint, Memory, plan_memory
from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings

MIB = 1 << 20
MODEL = Footprint(weights=GIB, per_slot=32 << 10, per_token=64 << 10, per_row=MIB)
WINDOW, CROSS = Window(100), Cross()


def plan(memory=64 * GIB, footprints=(MODEL,), groups=(FULL,), replicas=1, **settings):
    settings = EngineSettings(model="none", **({"device": "cpu"} | settings))
    memories = [
        Memory(memory, memory, replicas, "host" if settings.device == "cpu" else f"GPU {rank}")
        for rank in range(len(footprints))
    ]
    return plan_memory(settings, CacheShape(groups, 8192), footprints, memories)


def test_a_cpus_default_pool_is_modest_and_a_gpus_fills_its_share():
    assert plan().usage[0].kv == 2 * GIB
    assert plan(device="cuda").usage[0].total == pytest.approx(0.9 * 64 * GIB, abs=MIB)
    assert plan(memory_fraction=0.5).usage[0].total == pytest.approx(32 * GIB, abs=MIB)


def test_whatever_is_given_is_kept_and_the_rest_is_solved():
    both = plan(num_blocks=700, max_batch_tokens=33).capacity
    assert (both.num_blocks, both.max_batch_tokens) == (700, 33)
    assert plan(kv_memory="1GiB").usage[0].kv == GIB

    small, large = (plan(3 * GIB, max_batch_tokens=n).capacity.num_blocks for n in (256, 4096))
    assert small > large
    assert plan(3 * GIB, num_blocks=small + 300).capacity.max_batch_tokens < 256


def test_the_context_is_lowered_to_what_the_pool_holds():
    result = plan(num_blocks=10)
    assert result.capacity.max_model_len == 160
    assert "lowered from 8192 to 160" in result.notes[0]
    assert "--kv-memory 256MiB" in result.notes[0]
    assert not plan(kv_memory="256MiB").notes


def test_a_window_lets_a_small_pool_serve_the_whole_context():
    assert plan(groups=(WINDOW,), num_blocks=20, max_batch_tokens=64).capacity.max_model_len == 8192


def test_the_step_shrinks_so_that_a_window_fits_the_pool():
    capacity = plan(groups=(WINDOW,), num_blocks=20).capacity
    assert (capacity.max_model_len, capacity.max_batch_tokens) == (8192, 128)


@pytest.mark.parametrize("asked", [{}, {"num_blocks": 100}])
@pytest.mark.parametrize("group", [FULL, WINDOW])
def test_a_context_whose_tables_would_fill_the_memory_is_lowered(asked, group):
    settings = EngineSettings(model="none", device="cpu", **asked)
    model, memory = replace(MODEL, per_position=512), Memory(4 * GIB, 4 * GIB)
    result = plan_memory(settings, CacheShape((group,), 10**7), [model], [memory])
    assert result.capacity.max_model_len >= 1600
    assert result.usage[0].total <= result.budgets[0]
    assert "lowered from 10000000" in result.notes[0]


def test_replicas_and_ranks_share_a_host_but_not_a_gpu():
    alone = plan(16 * GIB, memory_fraction=0.5).budgets
    assert plan(16 * GIB, memory_fraction=0.5, replicas=2).budgets == (alone[0] // 2,)
    pair = plan(16 * GIB, (MODEL, MODEL), memory_fraction=0.5)
    assert sum(usage.total for usage in pair.usage) <= 8 * GIB
    gpus = plan(16 * GIB, (MODEL, MODEL), memory_fraction=0.5, device="cuda")
    assert gpus.usage[1].total > 7.9 * GIB


def test_the_tightest_rank_decides_the_pool():
    wide = replace(MODEL, per_slot=2 * MODEL.per_slot)
    expected = plan(footprints=[wide], device="cuda").capacity
    assert plan(footprints=[MODEL, wide], device="cuda").capacity == expected


def test_a_measured_peak_replaces_the_estimate():
    measured = plan(footprints=[replace(MODEL, measured=5 * GIB)], device="cuda").usage[0]
    assert measured.total - measured.kv == 5 * GIB


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"memory": GIB}, r"1\.0 GiB of weights.*budget is 819\.2 MiB.*--dtype"),
        ({"memory": GIB, "device": "cuda"}, "raise --tensor-parallel"),
        ({"num_blocks": 10**6}, r"488\.3 GiB for 1000000 KV.*lower --num-blocks \(\d+ blocks"),
        ({"kv_memory": "100GiB"}, "lower --kv-memory"),
        ({"memory": 2 * GIB, "max_batch_tokens": 10**5}, "lower --max-batch-tokens"),
        ({"kv_memory": "1KiB"}, "raise --kv-memory"),
        ({"num_blocks": 1, "groups": (FULL, WINDOW)}, "cannot hold a request"),
        ({"max_model_len": 8193}, "context is 8192"),
    ],
)
def test_a_plan_that_cannot_fit_gives_the_numbers_and_the_remedy(arguments, message):
    with pytest.raises(SetupError, match=message):
        plan(**arguments)


@given(
    memory=st.integers(GIB, 20 * GIB),
    ranks=st.integers(1, 3),
    groups=st.sampled_from([(FULL,), (WINDOW,), (FULL, WINDOW, WINDOW), (FULL, CROSS)]),
    device=st.sampled_from(["cpu", "cuda"]),
    block_size=st.sampled_from([4, 16, 256]),
    num_blocks=st.none() | st.integers(1, 3000),
    max_batch_tokens=st.none() | st.integers(1, 20000),
    max_model_len=st.none() | st.integers(2, 8192),
)
def test_every_plan_fits_its_budget_and_holds_its_longest_request(memory, ranks, **settings):
    try:
        result = plan(memory, [MODEL] * ranks, **settings)
    except SetupError:
        return
    capacity, sharing = result.capacity, ranks if settings["device"] == "cpu" else 1
    assert result.usage[0].total * sharing <= result.budgets[0] < memory
    assert (
        capacity.blocks_for(capacity.max_model_len, capacity.max_attached_len)
        <= capacity.num_blocks
    )
    assert 0 < capacity.max_scored_rows <= capacity.max_batch_tokens > capacity.max_attached_len
    assert (capacity.max_attached_len > 0) == (CROSS in capacity.groups)
    for name in ("num_blocks", "max_batch_tokens"):
        assert settings[name] in (None, getattr(capacity, name))
