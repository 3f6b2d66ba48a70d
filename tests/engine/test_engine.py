"""Whatever else happens in the engine, a request's output stays the same."""

import gc
import json
import queue
import random
import re
import threading
import weakref
from types import SimpleNamespace

import pytest

from shoal.engine import engine as engine_module
from shoal.engine.decoding.assistant import Assistant
from shoal.engine.decoding.generation import Hooks
from shoal.engine.engine import Engine
from shoal.engine.errors import InvalidRequest, Unavailable
from shoal.engine.loop import EngineLoop
from shoal.engine.messages import ChoiceProgress, Failure
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.share import FairShare
from tests.engine.fake_engine import (
    TOKENIZER,
    VOCAB_SIZE,
    Alternate,
    FakeEngine,
    FakeRunner,
    collect,
)
from tests.models import EOS

SCHEMA = {
    "type": "object",
    "properties": {"a": {"type": "boolean"}, "b": {"enum": ["x", "é"]}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
SAMPLED = {"do_sample": True, "temperature": 0.8, "top_p": 0.9}
KINDS = [
    {},
    SAMPLED | {"logprobs": 2, "top_k": 20},
    SAMPLED | {"num_return_sequences": 3, "repetition_penalty": 1.4, "frequency_penalty": 0.5},
    SAMPLED
    | {"stop_strings": ["ab", "bbc"], "logit_bias": dict.fromkeys(TOKENIZER("abc").input_ids, 8)},
    {"num_beams": 3, "num_return_sequences": 2, "logprobs": 1},
    SAMPLED | {"num_beams": 2, "no_repeat_ngram_size": 2},
    SAMPLED | {"guidance_scale": 1.5, "num_return_sequences": 2},
    {"guidance_scale": 2.0, "negative_prompt_ids": [9, 8, 7], "num_beams": 2},
    {"prompt_logprobs": 1, "stop_token_ids": list(range(100, 120))},
    {"logits_processors": [{"name": "alternate", "args": {"token_id": 70}}]},
    {"stopping_criteria": [{"name": "longer_than", "args": {"length": 20}}]},
    SAMPLED | {"watermarking_config": {"ngram_len": 3, "keys": [1, 2, 3]}},
    SAMPLED | {"structured_output": {"json_schema": SCHEMA}, "max_new_tokens": 30},
    {"structured_output": {"regex": "[ab]{3,9}"}, "num_beams": 2},
    {"structured_output": {"regex": "a{20}"}, "forced_eos_token_id": EOS},
    SAMPLED | {"logprobs": 5, "processed_logprobs": True, "top_k": 2},
    {"token_healing": True},
]
SPECULATION = [
    {},
    {},
    {"prompt_lookup_num_tokens": 4},
    {"assistant_model": "twin", "num_assistant_tokens": 3, "assistant_confidence_threshold": 0},
]


@pytest.fixture(scope="module")
def quiet():
    return FakeEngine()


@pytest.mark.parametrize("seed", range(8))
def test_a_crowd_chunking_preemption_speculation_and_overlap_change_nothing(quiet, seed):
    rng = random.Random(seed)
    crowded = FakeEngine(
        num_blocks=rng.choice([14, 15]), max_batch_tokens=rng.choice([5, 16]), asynchronous=seed % 2
    )
    stem, expected, cancelled = rng.choices(range(3, 9), k=24), {}, set()
    for options in rng.sample(KINDS, len(KINDS)):
        prompt = stem[: rng.randint(1, 24)]
        request_id = crowded.add(prompt, **options, **rng.choice(SPECULATION))
        expected[request_id] = quiet.run(prompt, **options)
        assert not isinstance(expected[request_id], Failure)
        for _ in range(rng.randint(0, 5)):
            crowded.step()
        if rng.random() < 0.15:
            cancelled.add(victim := rng.choice(list(expected)))
            crowded.engine.cancel(victim)
    crowded.drain()
    for request_id in expected.keys() - cancelled:
        assert crowded.outcome(request_id) == expected[request_id]
    stats = crowded.engine.stats()
    assert stats.preemptions
    assert stats.drafted_tokens
    assert bool(crowded.runner.planned_ahead) == crowded.runner.asynchronous


def test_an_asynchronous_runner_gets_each_step_before_the_last_is_read(quiet):
    overlapped, options = FakeEngine(asynchronous=True), SAMPLED | {"repetition_penalty": 1.3}
    assert overlapped.run([5, 6], **options) == quiet.run([5, 6], **options)
    assert overlapped.runner.planned_ahead == 11


@pytest.mark.parametrize("options", KINDS)
def test_a_request_resumes_from_any_point(quiet, options):
    request_id = quiet.add([5, 6, 7], **options)
    quiet.drain()
    deltas = quiet.events[request_id]
    whole = collect(deltas)
    for cut in range(0, len(deltas), 1 + len(deltas) // 8):
        progress = [ChoiceProgress([]) for _ in whole]
        for delta in deltas[:cut]:
            before = progress[delta.choice]
            progress[delta.choice] = ChoiceProgress(
                before.token_ids + delta.token_ids,
                before.text_offset + len(delta.text),
                delta.finish_reason is not None,
            )
        request_id = quiet.add([5, 6, 7], resume=progress, **options)
        quiet.drain()
        assert collect(deltas[:cut] + quiet.events[request_id]) == whole


def test_an_assistant_that_agrees_saves_steps():
    engine = FakeEngine()
    engine.run([5], **SAMPLED, **SPECULATION[-1], ignore_eos=True)
    stats = engine.engine.stats()
    assert (stats.steps, stats.drafted_tokens, stats.accepted_tokens) == (3, 9, 9)


def test_choices_and_beams_share_the_blocks_of_their_prompt():
    for options in (SAMPLED | {"num_return_sequences": 4}, {"num_beams": 4}):
        engine = FakeEngine()
        engine.add(list(range(3, 104)), **options)
        engine.step()
        engine.step()
        stats = engine.engine.stats()
        assert 25 < stats.total_blocks - stats.free_blocks <= 25 + 4
        assert stats.prompt_tokens == 101


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ({"suppress_tokens": list(range(VOCAB_SIZE))}, "INVALID_ARGUMENT", "ban every token"),
        ({"suppress_tokens": list(range(VOCAB_SIZE))} | SAMPLED, "INVALID_ARGUMENT", "ban every"),
        ({"suppress_tokens": list(range(VOCAB_SIZE)), "num_beams": 2}, "INVALID_ARGUMENT", "ban"),
        (
            {"exponential_decay_length_penalty": [0, 1e300], "min_new_tokens": 9},
            "INVALID_ARGUMENT",
            "overflow",
        ),
        (
            {
                "logits_processors": [
                    {"name": "alternate", "args": {"token_id": 5, "fail_after": 2}}
                ]
            },
            "INTERNAL",
            "'alternate' raised RuntimeError('out of ideas')",
        ),
    ],
)
def test_a_failing_request_fails_alone(quiet, options, code, message):
    engine = FakeEngine()
    good, bad = engine.add([5, 6], **SAMPLED), engine.add([5, 6], **options)
    engine.drain()
    assert engine.outcome(good) == quiet.run([5, 6], **SAMPLED)
    assert engine.outcome(bad).code == code
    assert message in engine.outcome(bad).message


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([VOCAB_SIZE], {}, "token id 259"),
        ([-1], {}, "token id -1"),
        ([5] * 256, {}, "256 tokens.* 256 tokens"),
        ([5] * 9, {"max_new_tokens": None, "max_length": 9}, "max_length is 9"),
        ([5], {"logit_bias": {999: 1}}, "logit_bias holds token id 999"),
        ([5], {"temperature": float("nan")}, "temperature"),
        ([5], {"top_pp": 1}, "did you mean 'top_p'"),
        ([5], {"num_beams": 2, "num_return_sequences": 3}, "exceeds num_beams"),
        ([5], {"stop_regex": "(a"}, "RE2"),
        ([5], {"stop_regex": "a*"}, "empty string"),
        ([5], {"logits_processors": ["os:system"]}, "not registered; this server has: alternate"),
        ([5], {"logits_processors": ["alternate"]}, "refused its arguments"),
        ([5], {"assistant_model": "/etc"}, "not registered"),
        ([5], {"assistant_early_exit": 1}, "loads weights"),
        ([5], {"structured_output": {"json_schema": {"type": "nope"}}}, "structured_output"),
        ([5], {"structured_output": {"grammar": "start: ("}}, "structured_output"),
        ([5], {"num_beams": 2, "stop_token_ids": list(range(99))}, "at most 64"),
        (
            [5],
            {"structured_output": {"regex": "a"}, "hooks": Hooks(criteria=[print])},
            "stopping_criteria",
        ),
        (
            [5],
            {
                "structured_output": {"regex": "a"},
                "stop_token_ids": 9,
                "include_stop_str_in_output": True,
            },
            "would add a stop token",
        ),
        (
            [5],
            {
                "structured_output": {"regex": "a"},
                "watermarking_config": {"ngram_len": 2, "keys": [1], "debug_mode": True},
            },
            "debug_mode",
        ),
        ([5], {"resume": []}, "one entry for each"),
    ],
)
def test_bad_requests_are_refused_with_the_cause(quiet, prompt, options, message):
    with pytest.raises(InvalidRequest, match=message):
        quiet.prepare(prompt, **options)


def test_output_is_clamped_to_the_context(quiet):
    (output,) = quiet.run([5] * 255, max_new_tokens=10**30, ignore_eos=True)
    assert (len(output.token_ids), output.ending[0]) == (1, "length")
    (scored,) = quiet.run([5] * 256, max_new_tokens=0, prompt_logprobs=0)
    assert (scored.token_ids, len(scored.prompt_logprobs)) == ([], 256)


@pytest.mark.parametrize("bias", [1e10, 1e30])
def test_no_bias_carries_beams_past_their_limit(quiet, bias):
    options = {"num_beams": 2, "length_penalty": 0, "sequence_bias": [([9], bias)]}
    (output,) = quiet.run([5], max_new_tokens=3, **options)
    assert (output.token_ids, output.ending[0]) == ([9, 9, 9], "length")


def test_a_huge_temperature_keeps_bans(quiet):
    (output,) = quiet.run([5], do_sample=True, temperature=1e300, suppress_tokens=[EOS])
    assert len(output.token_ids) == 12


def test_choices_that_move_in_step_honour_every_option(quiet):
    def ends_on_a_third(input_ids, scores):
        return input_ids[:, -1] % 3 == 0

    options = SAMPLED | {"num_return_sequences": 3, "logprobs": 1, "prompt_logprobs": 0}
    hooks = Hooks(processors=[lambda input_ids, scores: scores])
    assert quiet.run([5, 6], hooks=hooks, **options) == quiet.run([5, 6], **options)
    outputs = quiet.run([5, 6], hooks=hooks, max_new_tokens=0, **options)
    assert [output.token_ids for output in outputs] == [[], [], []]
    for output in quiet.run([5, 6], hooks=Hooks(criteria=[ends_on_a_third]), **options):
        assert all(token_id % 3 for token_id in output.token_ids[:-1])


def test_a_choices_watermark_does_not_depend_on_the_others(quiet):
    options = SAMPLED | {"watermarking_config": {"ngram_len": 3, "keys": [1, 2, 3]}}
    assert quiet.run([5], num_return_sequences=3, **options)[:1] == quiet.run([5], **options)


def test_an_assistant_reads_a_long_prompt_over_several_rounds(quiet):
    engine, runner, prompt = FakeEngine(), FakeRunner(max_batch_tokens=16), list(range(3, 103))
    options = {"ignore_eos": True, "assistant_confidence_threshold": 0}
    request_id = engine.add(prompt, hooks=Hooks(assistant=Assistant(runner)), **options)
    engine.step()
    assert runner.num_runs == 2
    engine.drain()
    assert engine.outcome(request_id) == quiet.run(prompt, **options)
    assert engine.engine.stats().accepted_tokens


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"num_return_sequences": 2}])
def test_a_finished_job_is_freed_without_the_collector(quiet, options, request):
    gc.disable()
    request.addfinalizer(gc.enable)
    processors = [Alternate(5)]
    kept = weakref.ref(processors[0])
    quiet.run([5], hooks=Hooks(processors=[processors.pop()]), **options)
    assert kept() is None


def test_eos_is_among_the_tokens_and_not_in_the_text(quiet):
    options = {"logit_bias": {EOS: 100}, "min_new_tokens": 2, "skip_special_tokens": False}
    (output,) = quiet.run([5], **options)
    assert (output.token_ids[2:], output.ending[0]) == ([EOS], "stop")
    assert output.text == TOKENIZER.decode(output.token_ids[:2])
    assert quiet.run([5], **options, ignore_eos=True)[0].text.endswith("</s>" * 10)


def test_max_time_ends_a_choice(quiet):
    (output,) = quiet.run([5], max_time=0)
    assert (len(output.token_ids), output.ending[0]) == (1, "time")


def test_beams_that_never_fit_together_fail_in_bounded_time(monkeypatch):
    monkeypatch.setattr(engine_module, "MAX_CROWDED_OUT_TOKENS", 100)
    failure = FakeEngine(num_blocks=12).run([5] * 20, num_beams=8, max_new_tokens=28)
    assert "do not fit the block pool together" in failure.message


@pytest.mark.parametrize("seed", range(6))
def test_structured_output_stops_only_on_a_valid_document(quiet, seed):
    spaces = dict.fromkeys(TOKENIZER(" \n").input_ids, 100 * (seed % 2))
    options = {"seed": seed, "do_sample": True, "max_new_tokens": 250, "logit_bias": spaces}
    (output,) = quiet.run([5], structured_output={"json_schema": SCHEMA}, **options)
    assert output.ending[0] == "stop"
    assert json.loads(output.text)["b"] in ("x", "é")
    assert not re.search(r"\s{17}", output.text)


@pytest.mark.parametrize(
    "shape",
    [
        {"choice": ["yes", 'n"😀']},
        {"regex": 'yes|n"😀'},
        {"grammar": 'start: "yes" | "n\\"😀"'},
        {"grammar": 'root ::= "yes" | "n\\"😀"'},
    ],
)
def test_every_kind_of_structure(quiet, shape):
    outputs = quiet.run(
        [5], structured_output=shape, do_sample=True, temperature=99, num_return_sequences=8
    )
    assert {output.text for output in outputs} == {"yes", 'n"😀'}


def test_a_failed_step_fails_every_request_and_stops_the_loop():
    fake, events = FakeEngine(), queue.Queue()
    fake.runner.run = lambda *_: 1 / 0
    loop = EngineLoop(fake.engine, fake.factory, events.put)
    loop.submit(job := fake.prepare([5]))
    (failure,) = events.get(timeout=60)
    assert (failure.request_id, failure.code) == (job.id, "UNAVAILABLE")
    assert isinstance(loop.error, ZeroDivisionError)
    with pytest.raises(Unavailable, match="division by zero"):
        loop.submit(fake.prepare([5]))


def test_a_call_runs_on_the_engines_thread_between_two_steps():
    fake, events = FakeEngine(), queue.Queue()
    loop = EngineLoop(fake.engine, fake.factory, events.put)
    loop.submit(job := fake.prepare([5], max_new_tokens=4, ignore_eos=True))
    seen = loop.between_steps(threading.current_thread)
    refused = loop.between_steps(lambda: fake.prepare([]))
    assert seen.result(60) is not threading.current_thread()
    assert isinstance(refused.exception(60), InvalidRequest)
    while (last := events.get(timeout=60)[-1]).finish_reason is None:
        pass
    assert (last.request_id, last.finish_reason) == (job.id, "length")

    assert isinstance(loop.between_steps(lambda: 1 / 0).exception(60), ZeroDivisionError)
    assert isinstance(loop.between_steps(print).exception(60), Unavailable)


def test_a_visit_for_urgent_pages_counts_as_a_step_that_may_stall():
    fake, seen = FakeEngine(), queue.Queue()
    tiers = SimpleNamespace(desk=SimpleNamespace(num_urgent=1))
    loop = EngineLoop(fake.engine, fake.factory, lambda _: visit(), tiers)

    def visit():  # it is in the inbox when the step ends, so the loop gives way to it
        loop.between_steps(lambda: seen.put(loop.busy_for_s))

    loop.submit(fake.prepare([5], max_new_tokens=1))
    assert seen.get(timeout=60) > 0
    loop.stop()


@pytest.mark.parametrize("seed", range(40))
def test_tenants_in_a_crowded_engine_get_the_answers_of_a_quiet_one(quiet, seed):
    dice = random.Random(seed)
    fake = FakeEngine(num_blocks=dice.choice([16, 64]), max_batch_tokens=dice.choice([4, 64]))
    fake.engine = Engine(
        fake.runner, Scheduler(fake.runner.capacity, max_running=dice.choice([2, 4, 16]))
    )
    kinds = [
        {},
        {"num_beams": 5},
        {"num_return_sequences": 3, "do_sample": True},
        {"guidance_scale": 2},
    ]
    sent = {}
    for _ in range(8):
        prompt, options = dice.choices(range(3, 9), k=dice.randint(1, 40)), dice.choice(kinds)
        job = fake.prepare(prompt, max_new_tokens=4, **options)
        job.ticket.share = FairShare(dice.choice("abcd"))
        sent[job.id], fake.events[job.id] = quiet.run(prompt, max_new_tokens=4, **options), []
        fake.engine.add(job)
        if dice.random() < 0.5:
            fake.step()
    fake.drain()
    assert {request_id: fake.outcome(request_id) for request_id in sent} == sent
