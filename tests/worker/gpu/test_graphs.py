"""The graph executor on a CPU. Only the capture is swapped out, for one that replays by calling."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from shoal.engine.plan import Capacity
from shoal.worker.devices.buckets import Bucket, Buckets
from shoal.worker.devices.executor import Executor
from shoal.worker.devices.graphs import GraphExecutor
from shoal.worker.devices.rehearsal import largest_plans, rehearse
from shoal.worker.devices.replay_check import check_replay
from tests.models import save_tiny_model
from tests.worker.driver import Driver, assert_matches, ints, random_tokens
from tests.worker.families import save_case, save_family
from tests.worker.threads import ThreadRanks

# Two cache groups: a full layer and a sliding one.
WINDOWED = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}


def floats(rank):
    return rank.pool.view(torch.float32)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return folder, save_tiny_model(folder, "qwen3", **WINDOWED)


def with_graphs(folder, ranks=1, max_batch_tokens=24):
    """A runner, and a list that gains an entry for each replay on rank 0."""
    runner = ThreadRanks(folder, ranks, max_batch_tokens=max_batch_tokens, max_model_len=256)
    replays = []

    def install(rank):
        def capture(work):
            work()
            return work if rank.spec.rank else lambda: replays.append(work) or work()

        rank.execute = GraphExecutor(rank, capture)

    runner._on_all(install)
    return runner, replays


@pytest.fixture
def pinned_down(checkpoint):
    """One rank that has the first five tokens of eleven sequences in its pool."""
    runner, replays = with_graphs(checkpoint[0])
    driver = Driver(runner, random_tokens([12] * 11, runner.vocab_size))
    runner.run(driver.plan(dict.fromkeys(range(11), range(5))))
    assert not replays  # too large for any bucket
    return runner.ranks[0], driver


@pytest.mark.parametrize("ranks", [1, 2])
def test_padded_steps_give_transformers_logits(checkpoint, ranks):
    folder, model = checkpoint
    runner, replays = with_graphs(folder, ranks)
    assert len(runner.capacity.groups) == 2
    assert_matches(runner, model, lengths=(41, 7, 22, 30, 3))
    assert len(set(replays)) >= 3


@pytest.mark.parametrize("tokens", [1, 3, 8, 100, 2048, 8192])
@pytest.mark.parametrize("rows", [16, 256, 4000])
def test_few_buckets_hold_every_step_with_little_padding(tokens, rows):
    buckets = Buckets(Capacity(1, 16, 100, tokens, min(rows, tokens)), mixed=True)
    made, used = list(buckets), set()
    assert made == sorted(set(made), reverse=True)
    assert len(made) <= 59
    for size in range(1, min(tokens, 2048) + 1):
        for crowd in {min(size, rows, most) for most in (1, 33, 512)}:
            bucket = buckets.holding(size, crowd, mixed=crowd < size)
            assert size <= bucket.tokens < size + max(64, size // 8)
            assert crowd <= bucket.sequences <= bucket.tokens
            used.add(bucket)
    assert used <= set(made)
    assert buckets.holding(min(tokens, 2048) + 1, 1, mixed=True) is None


def test_a_mixed_step_projects_only_its_scored_rows(checkpoint, monkeypatch):
    runner, replays = with_graphs(checkpoint[0], max_batch_tokens=2048)
    rank, heights = runner.ranks[0], []
    driver = Driver(runner, random_tokens([250, 250, 9], runner.vocab_size))
    plan = driver.plan({0: range(250), 1: range(249), 2: range(1)})
    plan = replace(plan, scored_rows=ints([249, 499]))
    logits = rank.kernels.logits
    monkeypatch.setattr(rank.kernels, "logits", lambda x, w: heights.append(len(x)) or logits(x, w))
    assert rank.execute.bucket_of(plan) == Bucket(512, 256, True)
    actual = runner.run(plan)
    assert (len(replays), heights) == (1, [2])
    torch.testing.assert_close(actual, Executor(rank)(plan), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("case", "sizes"),
    [
        ("qwen3_next", {}),
        ("qwen3", {"num_blocks": 2}),
        ("llama", {"max_batch_tokens": 1}),
        ("llama", {"max_model_len": 2}),
        ("t5", {"max_batch_tokens": 2}),
        ("bart", {}),
    ],
)
def test_the_check_of_replays_suits_any_capacity_and_leaves_the_pool_clean(
    tmp_path, monkeypatch, case, sizes
):
    monkeypatch.setenv("SHOAL_KERNELS", "reference")  # the CPU's recurrence takes no padding
    (save_family if case in ("t5", "bart") else save_case)(tmp_path, case)
    rank = ThreadRanks(tmp_path, **{"max_batch_tokens": 8, "max_model_len": 32} | sizes).ranks[0]
    rank.pool.zero_()
    graphs = GraphExecutor(rank, lambda work: work() or work)
    check_replay(graphs)
    assert not rank.pool.any()
    with pytest.raises(ValueError, match="off those of the same step run plainly"):
        check_replay(GraphExecutor(rank, lambda work: work() or (lambda: None)))


def test_a_step_takes_the_smallest_bucket_that_holds_it(pinned_down):
    rank, driver = pinned_down

    def bucket(*lengths):
        spans = {index: range(5, 5 + length) for index, length in enumerate(lengths)}
        return rank.execute.bucket_of(driver.plan(spans))

    assert bucket(1) == Bucket(1, 1, False)
    assert bucket(1, 1, 1) == Bucket(4, 4, False)
    assert bucket(*[1] * 9) == Bucket(16, 16, False)
    assert bucket(2) == Bucket(4, 4, True)
    assert bucket(1, 7, 1) == Bucket(16, 16, True)
    assert bucket(6, 6, 6, 6) == Bucket(24, 24, True)
    assert bucket(6, 6, 6, 7) is None
    crowded = replace(driver.plan({0: range(5, 6)}), block_ids=np.zeros(10**5, np.int32))
    assert rank.execute.bucket_of(crowded) is None


@pytest.mark.parametrize("lengths", [[1] * 9, [1, 1, 1], [3, 1, 1]])
def test_padding_touches_no_block(pinned_down, lengths):
    """The static buffer still holds a larger step, whose rows must not come back to life."""
    rank, driver = pinned_down
    rank.execute(driver.plan(dict.fromkeys(range(11), range(5, 6))))
    floats(rank)[:, 0] = 7.0  # where a padding row's zeros point
    plan = driver.plan({index: range(6, 6 + length) for index, length in enumerate(lengths)})
    before = floats(rank).clone()
    logits = rank.execute(plan).clone()
    padded = floats(rank).clone()
    floats(rank).copy_(before)
    torch.testing.assert_close(logits, Executor(rank)(plan), atol=1e-4, rtol=0)
    torch.testing.assert_close(padded, floats(rank), atol=1e-4, rtol=0, equal_nan=True)


def test_every_bucket_reuses_one_buffer_of_inputs_and_one_of_logits(pinned_down):
    rank, driver = pinned_down
    steps, forward = [], rank.model.forward
    rank.model.forward = lambda step: steps.append(step) or forward(step)
    execute = GraphExecutor(rank, lambda work: work() or work)
    outputs = [execute(driver.plan(dict.fromkeys(range(n), range(5, 6)))) for n in (3, 11, 4)]
    assert len({output.data_ptr() for output in outputs}) == 1
    inputs = [
        tensor
        for step in steps
        for batch in step.batches
        for tensor in (step.scored_rows, batch.slots, batch.block_ids)
    ]
    assert len({tensor.untyped_storage().data_ptr() for tensor in inputs}) == 1


@pytest.mark.parametrize("scored", [[], [1], [0, 2]])
def test_only_the_scored_rows_come_back_and_copies_come_first(pinned_down, scored):
    rank, driver = pinned_down
    plan = driver.plan(dict.fromkeys(range(3), range(5, 6)))
    expected = Executor(rank)(plan)[scored]
    source, target = int(plan.block_ids[0]), driver.tables[0][10][2]
    plan.block_ids[0] = target
    plan = replace(plan, scored_rows=ints(scored), copies=ints([source, target], -1, 2))
    torch.testing.assert_close(rank.execute(plan), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("ranks", [1, 3])
def test_tokens_still_on_the_device_reach_every_rank(checkpoint, ranks):
    runner, replays = with_graphs(checkpoint[0], ranks, max_batch_tokens=4)
    plan = Driver(runner, [[40], [50], [60]]).plan(dict.fromkeys(range(3), range(1)))
    expected = runner.run(plan).clone()
    ahead = replace(plan, token_ids=ints([-3, 50, -1]))
    assert torch.equal(runner.run(ahead, torch.tensor([60, 9, 40])), expected)
    assert len(replays) == 2


def test_the_rehearsal_fills_a_step_on_a_pool_of_one_block(checkpoint):
    runner = ThreadRanks(checkpoint[0], 2, max_batch_tokens=300, max_model_len=128)
    (plan,) = largest_plans(runner.capacity, runner.vocab_size)
    assert np.diff(plan.query_starts).tolist() == [1, 128, 128, 43]
    assert plan.context_lens.tolist() == [128, 128, 128, 43]
    assert len(plan.scored_rows) == runner.capacity.max_scored_rows
    runner._on_all(rehearse)
    for rank in runner.ranks:
        assert floats(rank)[:, 1:].isnan().all()
        assert floats(rank)[:, 0].isfinite().all()


def test_the_rehearsal_suits_stock_modules(tmp_path):
    save_tiny_model(tmp_path, "gpt_neox")
    runner = ThreadRanks(tmp_path, 2, max_batch_tokens=40, max_model_len=32)
    runner._on_all(rehearse)
    assert all(floats(rank)[:, 0].isfinite().all() for rank in runner.ranks)


def test_the_rehearsal_encodes_the_longest_source(tmp_path):
    sizes = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1}
    config = AutoConfig.for_model("t5", decoder_start_token_id=0, **sizes)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    runner = ThreadRanks(tmp_path, max_batch_tokens=40)
    plans = list(largest_plans(runner.capacity, runner.vocab_size))
    assert [(len(plan.token_ids), len(plan.attached_ids)) for plan in plans] == [(39, 1), (1, 39)]
    runner._on_all(rehearse)
