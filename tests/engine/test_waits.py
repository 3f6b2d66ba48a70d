"""A step's tokens are drawn in one batch, and the next step is seldom held up for them."""

import gc
import time

import pytest

from shoal.engine.cache.kinds import FULL, State
from shoal.engine.decoding import draws
from shoal.engine.options.model import Options
from shoal.engine.sampling import documents
from shoal.engine.sampling.json_escapes import SlashSpellings
from shoal.engine.sampling.sampler import Drawing
from tests.engine.drafting.copying_model import COPYING, FILE, plain_engine
from tests.engine.fake_engine import FakeEngine
from tests.engine.test_engine import SAMPLED, SCHEMA

FLAWED = [*COPYING[:3], 9, *COPYING[4:]]  # so that some guesses are wrong
BUILT_IN = {
    "least length": {"min_new_tokens": 9, "eos_token_id": FILE[14]},
    "biases": {"logit_bias": {FILE[15]: -100}, "sequence_bias": [[FILE[19:21], -99.0]]},
    "bans": {"bad_words_ids": [FILE[13:15]], "suppress_tokens": [FILE[22]]},
    "n-grams": {"no_repeat_ngram_size": 12, "encoder_no_repeat_ngram_size": 9},
    "forced end": {"forced_eos_token_id": 5, "remove_invalid_values": True},
    "allowed tokens": {"allowed_token_ids": FILE[:20]},
    "grammar": {"structured_output": {"regex": "[ -~]{25}"}},
    "entropy": SAMPLED | {"top_h": 0.9, "eta_cutoff": 0.01, "typical_p": 0.9},
    "green list": SAMPLED | {"watermarking_config": {"bias": 3.0}},
    "SynthID": SAMPLED | {"watermarking_config": {"ngram_len": 3, "keys": [1, 2, 3]}},
}


def calls_of(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *given: calls.append(given) or original(*given))
    return calls


@pytest.mark.parametrize("options", BUILT_IN.values(), ids=BUILT_IN)
def test_a_draft_is_checked_in_one_batch_under_any_built_in_option(monkeypatch, options):
    options = options | {"max_new_tokens": 30, "logprobs": 1, "processed_logprobs": True}
    expected = plain_engine().run(FLAWED, **options)
    batches = calls_of(monkeypatch, draws, "start_drawing")
    fake = plain_engine(asynchronous=True)
    assert fake.run(FLAWED, prompt_lookup_num_tokens=4, **options) == expected
    stats = fake.engine.stats()
    assert len(batches) <= stats.steps
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.parametrize(("num_others", "overlaps"), [(3, False), (7, True)])
def test_one_request_that_drafts_does_not_hold_up_a_crowd(num_others, overlaps):
    fake, long = plain_engine(asynchronous=True), {"max_new_tokens": 30, "ignore_eos": True}
    for _ in range(num_others):
        fake.add(FILE[:3], **long)
    drafting = fake.add(COPYING, prompt_lookup_num_tokens=2, **long)
    for _ in range(8):
        fake.step()
    assert bool(fake.runner.planned_ahead) == overlaps
    fake.drain()
    assert fake.outcome(drafting) == plain_engine().run(COPYING, **long)
    assert fake.engine.stats().accepted_tokens > 15


def once_sitting_out(fake, request_id):
    (sequence,) = fake.engine.jobs[request_id].sequences
    for _ in range(8):
        fake.step()
        if sequence.num_tentative and not sequence.wants_step:
            return sequence
    pytest.fail("no draft sat out")


@pytest.mark.parametrize("groups", [(FULL,), (FULL, State(1))], ids=str)
def test_a_draft_that_sits_out_may_be_preempted_or_cancelled(groups):
    long = {"max_new_tokens": 24, "ignore_eos": True, "logprobs": 0}
    fake = plain_engine(asynchronous=True, groups=groups)
    for _ in range(14):
        fake.add(FILE[:3], max_new_tokens=16, ignore_eos=True)
    kept, cancelled = (fake.add(FLAWED, prompt_lookup_num_tokens=4, **long) for _ in range(2))
    fake.engine.scheduler.preempt(once_sitting_out(fake, kept))
    once_sitting_out(fake, cancelled)
    fake.engine.cancel(cancelled)
    fake.drain()
    assert fake.outcome(kept) == plain_engine(groups=groups).run(FLAWED, **long)


def test_guesses_that_a_grammar_forbids_leave_nothing_for_the_collector(request):
    gc.collect(1)
    gc.disable()
    request.addfinalizer(gc.enable)
    fake = plain_engine(asynchronous=True)
    fake.run(FLAWED, prompt_lookup_num_tokens=4, structured_output={"regex": "[a-c]{9}"})
    stats = fake.engine.stats()
    assert stats.accepted_tokens < stats.drafted_tokens
    assert Drawing not in map(type, gc.get_objects(0))


def test_a_grammar_is_slow_if_its_respelt_tokens_are(monkeypatch):
    calls = calls_of(monkeypatch, SlashSpellings, "allow")
    monkeypatch.setattr(time, "thread_time", lambda: float(len(calls)))
    document = FakeEngine().factory._grammars.compile(
        Options.parse({"structured_output": {"json_schema": SCHEMA}}).structured_output,
        None,
        [0],
        "",
    )
    assert document.grammar.is_slow


@pytest.mark.parametrize("is_slow", [False, True])
def test_masks_are_made_together_unless_that_proves_slow(monkeypatch, is_slow):
    shapes = [{"json_schema": SCHEMA}, {"json_schema": {"type": "string"}}, {"regex": "a[bc]{9}"}]
    asked = [
        SAMPLED | {"structured_output": shapes[seed % 3], "seed": seed, "max_new_tokens": 9}
        for seed in range(12)
    ]
    alone = FakeEngine()
    expected = [alone.run([5], **options) for options in asked]
    batches = calls_of(monkeypatch, documents, "fill_next_token_bitmask_par")
    monkeypatch.setattr(documents, "_USUAL_S", -1 if is_slow else 1e3)
    fake = FakeEngine(asynchronous=True)
    request_ids = [fake.add([5], **options) for options in asked]
    fake.drain()
    assert list(map(fake.outcome, request_ids)) == expected
    assert len(batches) == 1 if is_slow else len(batches) > 4
    assert fake.runner.planned_ahead


def test_scoring_a_prompt_holds_up_no_step():
    fake, prompt = FakeEngine(asynchronous=True, max_batch_tokens=16), list(range(10, 160))
    fake.add([5], max_new_tokens=30, ignore_eos=True)
    scoring = fake.add(prompt, prompt_logprobs=1, max_new_tokens=0)
    fake.drain()
    assert fake.runner.planned_ahead == 29
    assert fake.outcome(scoring) == FakeEngine().run(prompt, prompt_logprobs=1, max_new_tokens=0)
