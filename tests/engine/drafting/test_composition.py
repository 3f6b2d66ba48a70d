"""Drafts that the engine makes by itself change nothing that a request can see."""

import pytest

from shoal.engine.cache.kinds import FULL, State, Window
from shoal.engine.decoding import draws
from shoal.engine.decoding.generation import Hooks
from shoal.engine.messages import ChoiceProgress
from tests.engine.drafting.copying_model import COPYING, FILE, drafting_engine, plain_engine
from tests.engine.fake_engine import TOKENIZER

USUAL = {"max_new_tokens": 40, "logprobs": 1}
SAMPLED = {"do_sample": True, "temperature": 0.9, "top_p": 0.95}
KINDS = {
    "sampling": SAMPLED | {"processed_logprobs": True},
    "penalties": {"repetition_penalty": 1.05, "frequency_penalty": 0.3, "max_new_tokens": 50},
    "choices": SAMPLED | {"num_return_sequences": 3},
    "guidance": {"guidance_scale": 1.1},
    "stop string": {"stop_strings": [TOKENIZER.decode(FILE[14:16])]},
    "grammar": {"structured_output": {"regex": "[ -~]*"}},
    "plug-ins": {
        "logits_processors": [{"name": "alternate", "args": {"token_id": 70, "fail_after": 99}}],
        "stopping_criteria": [{"name": "longer_than", "args": {"length": 55}}],
    },
}


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("options", KINDS.values(), ids=KINDS)
def test_options(options, asynchronous):
    fake = drafting_engine(asynchronous=asynchronous)
    expected = plain_engine().run(COPYING, **USUAL | options)
    assert fake.run(COPYING, **USUAL | options) == expected
    assert fake.engine.stats().accepted_tokens


@pytest.mark.parametrize("groups", [(FULL, Window(6)), (FULL, State(3))], ids=str)
@pytest.mark.parametrize("asynchronous", [False, True])
def test_rejected_drafts_roll_back_in_every_kind_of_cache(groups, asynchronous):
    settings = {"boost": 7.0, "groups": groups}
    options = SAMPLED | {"max_new_tokens": 50, "logprobs": 1, "presence_penalty": 0.2}
    options |= {"num_return_sequences": 2, "repetition_penalty": 1.01}
    fake = drafting_engine(asynchronous=asynchronous, **settings)
    assert fake.run(COPYING, **options) == plain_engine(**settings).run(COPYING, **options)
    stats = fake.engine.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def test_a_callers_processor_sees_each_token_once_and_no_wrong_guess():
    def lengths_and_last_tokens(fake):
        seen = []

        def watch(input_ids, scores):
            seen.append((input_ids.shape[1], int(input_ids[0, -1])))
            scores[0, FILE[0]] += 99 * (len(seen) % 17 == 0)
            return scores

        fake.run(COPYING, hooks=Hooks(processors=[watch]), **USUAL)
        return seen

    fake = drafting_engine()
    assert lengths_and_last_tokens(fake) == lengths_and_last_tokens(plain_engine())
    assert 0 < fake.engine.stats().accepted_tokens < fake.engine.stats().drafted_tokens


def test_a_resumed_reply_is_drafted_from_what_it_had_sent():
    options = {"max_new_tokens": 90}
    (whole,) = plain_engine().run(FILE[:1], **options)
    fake = drafting_engine()
    request_id = fake.add(FILE[:1], resume=[ChoiceProgress(whole.token_ids[:60])], **options)
    fake.drain()
    sent = [token for delta in fake.events[request_id] for token in delta.token_ids]
    assert sent == whole.token_ids[60:]
    assert fake.engine.stats().accepted_tokens > 15


def test_a_steps_guesses_are_checked_in_one_batch_of_draws(monkeypatch):
    batches, draw = [], draws.start_drawing
    monkeypatch.setattr(draws, "start_drawing", lambda *a: batches.append(1) or draw(*a))
    fake = drafting_engine()
    fake.run(COPYING, repetition_penalty=1.1, **SAMPLED | USUAL)
    assert len(batches) == fake.engine.stats().steps < 15
