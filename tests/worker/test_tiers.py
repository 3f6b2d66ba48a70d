"""KV that has been to host memory, a disk or another engine gives the same answer as before."""

import errno
import random
import stat
import time

import pytest

from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.inputs import Inputs, block_hashes
from shoal.engine.tiers import disk
from shoal.engine.tiers.desk import PageDesk
from shoal.worker import LLM

BLOCK = 4
SMALL = {"block_size": BLOCK, "max_batch_tokens": 32, "threads": 1, "max_model_len": 128}
PROMPT = random.Random(0).choices(range(3, 259), k=65)


@pytest.fixture
def folder(family_folder):
    return family_folder


def answer(llm, prompt=PROMPT, **options):
    result = llm.submit(prompt, max_new_tokens=6, logprobs=0, ignore_eos=True, **options).result(60)
    return [(each.token_id, each.logprob) for each in result.logprobs], result.cached_tokens


def pool_of(llm):
    return llm._engine.running.loop._engine.scheduler.cache.pool


def flush(llm):
    """Other prompts take every block."""
    first, rng = block_hashes(Inputs(PROMPT), BLOCK), random.Random(1)
    while any(pool_of(llm).find(each) is not None for each in first):
        answer(llm, rng.choices(range(3, 259), k=100))


def least_pool(folder):
    with LLM(folder, **SMALL) as llm:
        return 2 * llm._engine.running.loop.capacity.blocks_for(128)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_next", "deepseek_v3"])
def test_an_evicted_prefix_returns_from_host_memory(folder, family):
    settings = SMALL | {"num_blocks": least_pool(folder(family)), "kv_offload": {"memory": "32MiB"}}
    with LLM(folder(family), **settings) as llm:
        expected, _ = answer(llm)
        flush(llm)
        assert answer(llm) == (expected, 64)
        assert llm.stats().host_tokens == 64
        assert answer(llm, cache_salt="another")[1] == 0
        pool_of(llm).check()


def test_a_peer_with_no_room_for_pages_does_not_end_the_engine(folder):
    with LLM(folder("llama"), **SMALL) as llm:
        expected, _ = answer(llm)
        assert llm._engine.running.loop.pages.hottest(-1) == []
        assert answer(llm) == (expected, 64)


def test_preempted_requests_swap_and_do_not_compute_again(folder, monkeypatch):
    rng = random.Random(2)
    prompts = [rng.choices(range(3, 259), k=rng.randrange(20, 50)) for _ in range(8)]
    options = {"max_new_tokens": 60, "ignore_eos": True, "logprobs": 0, "progress_bar": False}
    runs = []
    for memory in 0, "8MiB":
        settings = {"num_blocks": 48, "speculation": "off", "kv_offload": {"memory": memory}}
        with LLM(folder("llama"), **SMALL | settings) as llm:
            ranks, computed = llm._engine.running.ranks, []
            run = ranks.run
            monkeypatch.setattr(
                ranks,
                "run",
                lambda p, s, run=run, n=computed: n.append(len(p.token_ids)) or run(p, s),
            )
            results = llm.generate_batch(prompts, **options)
            runs.append(([r.logprobs for r in results], sum(computed), llm.stats().preemptions))
    (expected, recomputing, _), (answers, swapping, preemptions) = runs
    assert answers == expected
    least = sum(map(len, prompts)) + 8 * 59
    assert preemptions
    assert swapping - least <= preemptions * BLOCK < recomputing - least


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_next", {}),
        ("gemma4_text", {"kv_cache_dtype": "int8"}),
        ("nemotron_h", {}),
        ("lfm2", {}),
        ("deepseek_v3", {}),
        ("gpt_neox", {}),
    ],
)
def test_pages_pass_between_any_numbers_of_ranks(folder, family, settings):
    with (
        LLM(folder(family), **SMALL | settings) as one,
        LLM(folder(family), tensor_parallel=2, **SMALL | settings) as two,
    ):
        for giver, taker, salt in (one, two, "a"), (two, one, "b"):
            hashes = block_hashes(Inputs(PROMPT, salt=salt), BLOCK)
            expected, _ = answer(giver, cache_salt=salt)
            source, target = (llm._engine.running.loop.pages for llm in (giver, taker))
            assert source.key == target.key
            length, names = source.offer(hashes, target.reach(hashes))
            for pages in source.export(names):
                target.accept(pages)
            assert target.reach(hashes) == length == 16
            got, cached = answer(taker, cache_salt=salt)
            assert cached == 64
            if family == "gpt_neox":  # stock modules round by their layout
                assert dict(got) == pytest.approx(dict(expected), abs=1e-4)
            else:
                assert got == expected
        with pytest.raises(InvalidRequest, match="not of this model"):
            target.accept([pages[0]._replace(data=b"short")])


def on_disk(path, **more):
    return SMALL | {"num_blocks": 256, "kv_offload": {"disk": "1GiB", "path": str(path)} | more}


def pages_in(path):
    return sorted(path.rglob("*.kv"))


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_the_disk_outlasts_a_restart_and_is_private(folder, family, tmp_path):
    with LLM(folder(family), **on_disk(tmp_path)) as llm:
        expected, _ = answer(llm)
    assert {stat.S_IMODE(file.stat().st_mode) & 0o77 for file in tmp_path.rglob("*")} == {0}
    with LLM(folder(family), **on_disk(tmp_path)) as llm:
        assert answer(llm, cache_salt="another")[1] == 0
        assert answer(llm) == (expected, 64)
        assert llm.stats().disk_tokens == 64
    with LLM(folder(family), dtype="bfloat16", **on_disk(tmp_path)) as llm:
        assert answer(llm)[1] == 0


def test_a_load_is_counted_before_its_request_ends(folder, tmp_path, monkeypatch):
    with LLM(folder("llama"), **on_disk(tmp_path)) as llm:
        expected, _ = answer(llm)
    load = PageDesk.load
    monkeypatch.setattr(PageDesk, "load", lambda *given: (load(*given), time.sleep(0.3))[0])
    with LLM(folder("llama"), **on_disk(tmp_path)) as llm:
        assert answer(llm) == (expected, 64)
        assert llm.stats().disk_tokens == 64


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data, other: data[:100],
        lambda data, other: data[:7] + b"\x02" + data[8:],
        lambda data, other: other,
    ],
    ids=["a bit", "cut short", "another version", "another page"],
)
def test_a_damaged_file_costs_only_its_recompute(folder, tmp_path, damage):
    with LLM(folder("llama"), **on_disk(tmp_path)) as llm:
        expected, _ = answer(llm)
    hashes = block_hashes(Inputs(PROMPT), BLOCK)
    file, other = (next(tmp_path.rglob(f"*{hashes[index].hex()}.kv")) for index in (9, 3))
    sound = file.read_bytes()
    file.write_bytes(damage(sound, other.read_bytes()))
    with LLM(folder("llama"), **on_disk(tmp_path)) as llm:
        assert answer(llm) == (expected, 9 * BLOCK)
        assert llm.stats().damaged_pages == 1
    assert file.read_bytes() == sound


def test_engines_that_share_a_folder_share_its_bound(folder, tmp_path):
    settings, rng = on_disk(tmp_path, disk=200_000), random.Random(3)
    with LLM(folder("llama"), **settings) as one, LLM(folder("gemma2"), **settings) as other:
        for llm in (one, other) * 4:
            answer(llm, rng.choices(range(3, 259), k=100))
    assert 100_000 < sum(file.stat().st_size for file in pages_in(tmp_path)) <= 200_000


def test_a_full_disk_costs_one_warning(folder, tmp_path, monkeypatch, caplog):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk, "_header", full)
    with LLM(folder("llama"), **on_disk(tmp_path)) as llm:
        assert answer(llm)[0] == answer(llm)[0]
    assert not pages_in(tmp_path)
    assert caplog.text.count("No space left") == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kv_offload": {"path": "somewhere"}}, "path needs disk"),
        ({"kv_offload": {"memory": "1MiB"}, "prefix_caching": False}, "needs prefix_caching"),
        ({"kv_offload": {"memory": "4TiB"}}, "not enough memory"),
        ({"kv_offload": {"disk": "1GiB", "path": "/proc/none"}}, "cannot use"),
    ],
)
def test_tiers_that_cannot_work_are_refused(folder, settings, cause):
    with pytest.raises(SetupError, match=cause):
        LLM(folder("llama"), **SMALL | settings)
