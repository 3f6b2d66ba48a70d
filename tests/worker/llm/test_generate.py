"""`LLM.generate` on a tiny random model, against transformers."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers as hf
from packaging.version import Version
from scipy.stats import chisquare

from shoal.worker import LLM
from tests.models import save_tiny_model
from tests.worker.llm.oracle import (
    TENSORS,
    Spy,
    assert_close,
    assert_same_distributions,
    assert_same_output,
)

current_rules = pytest.mark.skipif(
    Version(hf.__version__) < Version("5.27"),
    reason="older versions penalize padding and order sampled beams differently",
)
MANY_EOS = list(range(2, 259, 16))  # so that rows end at different times


def random_options(rng):
    def tokens(count):
        return rng.sample(range(3, 259), count)

    menu = {
        "repetition_penalty": rng.choice([0.7, 1.5]),
        "encoder_repetition_penalty": 1.6,
        "no_repeat_ngram_size": rng.choice([1, 2]),
        "encoder_no_repeat_ngram_size": 1,
        "bad_words_ids": [[t] for t in tokens(30)] + [tokens(2)],
        "sequence_bias": [[[t], rng.uniform(-4, 4)] for t in tokens(30)],
        "suppress_tokens": tokens(40),
        "begin_suppress_tokens": tokens(100),
        "forced_eos_token_id": 2,
        "min_new_tokens": 4,
        "exponential_decay_length_penalty": (2, 1.3),
        "renormalize_logits": True,
        "remove_invalid_values": True,
        "eos_token_id": MANY_EOS,
    }
    options = {name: menu[name] for name in rng.sample(list(menu), rng.randint(1, 5))}
    if rng.random() < 0.5:
        options |= {
            "num_beams": (beams := rng.randint(2, 4)),
            "num_return_sequences": rng.randint(1, beams),
            "length_penalty": rng.choice([-1.0, 0.0, 1.0, 2.0]),
            "early_stopping": rng.choice([True, False, "never"]),
            "eos_token_id": MANY_EOS,
        }
    elif rng.random() < 0.3:
        options["guidance_scale"] = 1.7
    return (
        options | {"max_new_tokens": rng.randint(5, 12)} | (TENSORS if rng.random() < 0.5 else {})
    )


@current_rules
def test_random_combinations_run_concurrently(llm, model, single, padded):
    rng = random.Random(0)
    calls = [rng.choice([single, padded]) | random_options(rng) for _ in range(60)]
    before = llm.stats().preemptions
    with ThreadPoolExecutor(12) as threads:
        outputs = list(threads.map(lambda call: llm.generate(**call), calls))
    assert llm.stats().preemptions > before
    for call, ours in zip(calls, outputs, strict=True):
        print(call)
        assert_same_output(ours, model.generate(**call))


@current_rules
@pytest.mark.parametrize("rows", ["single", "padded"])
def test_sampling_with_several_returns(llm, model, monkeypatch, request, rows):
    options = {
        "temperature": 1.3,
        "top_p": 0.9,
        "repetition_penalty": 1.2,
        "eos_token_id": MANY_EOS,
    }
    options["max_new_tokens"] = 12
    inputs = request.getfixturevalue(rows)
    assert_same_distributions(llm, model, monkeypatch, inputs, num_return_sequences=2, **options)
    # Rows that run apart get the random numbers that they get in step.
    options |= {"do_sample": True, "seed": 5, "num_return_sequences": 2}
    in_step = llm.generate(**inputs, **options, **TENSORS).sequences
    assert_close(llm.generate(**inputs, **options), in_step)


def test_samples_follow_the_processed_scores(llm, model, single):
    options = {"do_sample": True, "top_k": 6, "temperature": 2.0, "max_new_tokens": 1}
    scores = model.generate(**single, **options, **TENSORS).scores[0][0].double()
    drawn = llm.generate(**single, **options, seed=0, num_return_sequences=2000)[:, -1]
    counts, allowed = drawn.bincount(minlength=len(scores)), scores.isfinite()
    assert chisquare(counts[allowed], 2000 * scores.softmax(0)[allowed]).pvalue > 0.001


@current_rules
def test_beam_sampling_draws_as_transformers_does(llm, model, single):
    options = {
        "do_sample": True,
        "num_beams": 2,
        "top_k": 6,
        "temperature": 3.0,
        "max_new_tokens": 1,
    }
    batch = {name: tensor.repeat(400, 1) for name, tensor in single.items()}
    torch.manual_seed(0)
    ours, theirs = (
        m.generate(**batch, **options)[:, -1].bincount(minlength=259) for m in (llm, model)
    )
    assert (ours > 0).sum() > 1
    assert (ours - theirs).abs().max() < 40


def test_torch_seed_governs_sampling(llm, single):
    def sample(seed):
        torch.manual_seed(seed)
        return llm.generate(**single, do_sample=True).tolist()

    assert sample(1) == sample(1) != sample(2)


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
def test_precedence_of_call_config_checkpoint_and_default(llm, model, single, monkeypatch):
    assert_same_output(llm.generate(**single), model.generate(**single))
    config = hf.GenerationConfig(max_length=25, repetition_penalty=2.0)
    for owner in (llm, model):
        monkeypatch.setattr(owner.generation_config, "repetition_penalty", 0.5)
        monkeypatch.setattr(owner.generation_config, "suppress_tokens", list(range(100)))
    for call in ({}, {"max_new_tokens": 3}, {"repetition_penalty": 1.0}, {"suppress_tokens": None}):
        call |= single | {"generation_config": config}
        assert_same_output(llm.generate(**call), model.generate(**call))


def test_a_mask_is_inferred_from_padding(llm, model, padded):
    call = {"inputs": padded["input_ids"], "max_new_tokens": 4}
    assert_same_output(llm.generate(**call), model.generate(**call))


@pytest.mark.parametrize("rows", ["single", "padded"])
@pytest.mark.parametrize("num_beams", [1, 2])
def test_users_objects_see_the_same_arguments(llm, model, request, rows, num_beams):
    def run(owner):
        spy, seen = Spy(), []

        def criterion(input_ids, scores, **_):
            seen.append((input_ids.clone(), torch.tensor(len(scores))))
            return input_ids[:, -1] % 5 == 0

        def allowed(batch_id, input_ids):
            return list(range(20 * batch_id + len(input_ids), 200))

        output = owner.generate(
            **request.getfixturevalue(rows),
            **TENSORS,
            num_beams=num_beams,
            max_new_tokens=6,
            repetition_penalty=3.0,
            logits_processor=hf.LogitsProcessorList(
                [spy, hf.RepetitionPenaltyLogitsProcessor(1.1)]
            ),
            stopping_criteria=hf.StoppingCriteriaList([criterion]),
            prefix_allowed_tokens_fn=allowed,
        )
        return output, tuple(spy.calls), tuple(seen)

    (ours, *we_saw), (theirs, *they_saw) = run(llm), run(model)
    assert_same_output(ours, theirs)
    assert_close(tuple(we_saw), tuple(they_saw))


@pytest.mark.filterwarnings("ignore:Using the model-agnostic")
@pytest.mark.parametrize("criterion", [hf.MaxLengthCriteria(45), hf.EosTokenCriteria(MANY_EOS)])
def test_a_stock_criterion_replaces_the_built_in_rule(llm, model, padded, criterion):
    call = padded | {"stopping_criteria": hf.StoppingCriteriaList([criterion])}
    assert_same_output(llm.generate(**call), model.generate(**call))


def test_a_processor_may_keep_its_arguments(llm, model, single):
    def seen_by_processor(owner):
        seen = []

        def keep(input_ids, scores):
            seen.append(scores)
            return scores * 2

        owner.generate(**single, max_new_tokens=4, logits_processor=hf.LogitsProcessorList([keep]))
        return tuple(seen)

    assert_close(seen_by_processor(llm), seen_by_processor(model))


@pytest.mark.parametrize(
    "options",
    [
        {"max_new_tokens": np.int64(5), "eos_token_id": torch.tensor(MANY_EOS)},
        {"eos_token_id": (np.int64(2), torch.tensor(9)), "pad_token_id": np.int64(0)},
        {"eos_token_id": -1, "stopping_criteria": [lambda ids, _: ids[:, -1] % 5 == 0]},
        {"labels": torch.ones(3, 4, dtype=torch.long), "top_k": None, "temperature": None},
    ],
)
def test_arguments_as_scripts_pass_them(llm, model, padded, options):
    call = padded | {"max_new_tokens": 8} | options
    assert_same_output(llm.generate(**call), model.generate(**call))


def test_to_takes_only_what_the_model_already_is(llm):
    assert llm.to("cpu").to(llm.device, dtype=torch.float32) is llm
    with pytest.raises(ValueError, match="when loading"):
        llm.to(torch.bfloat16)


def test_a_users_exception_reaches_the_user(llm, single):
    with pytest.raises(ZeroDivisionError):
        llm.generate(**single, logits_processor=[lambda input_ids, scores: 1 / 0])
    with pytest.raises(ValueError, match="cannot call the LLM"):
        llm.generate(**single, logits_processor=[lambda *_: llm.generate(**single)])


def test_streamers(llm, model, single, padded):
    class Recorder(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    ours, theirs = Recorder(), Recorder()
    llm.generate(**padded, eos_token_id=MANY_EOS, max_new_tokens=9, streamer=ours)
    model.generate(**padded, eos_token_id=MANY_EOS, max_new_tokens=9, streamer=theirs)
    assert_close(tuple(ours), tuple(theirs))
    streamer = hf.TextIteratorStreamer(llm.tokenizer)
    output = llm.generate(**single, streamer=streamer, suppress_tokens=list(range(90, 259)))
    assert "".join(streamer) == llm.tokenizer.decode(output[0])


@pytest.mark.parametrize("num_beams", [1, 3])
def test_hidden_states_attentions_and_transition_scores(llm, model, padded, num_beams):
    call = padded | TENSORS | {"output_attentions": True, "output_hidden_states": True}
    ours, theirs = (m.generate(**call, num_beams=num_beams, max_new_tokens=4) for m in (llm, model))
    assert_same_output(ours, theirs)
    our_scores, their_scores = (
        m.compute_transition_scores(out.sequences, out.scores, out.get("beam_indices"), True)
        for m, out in ((llm, ours), (model, theirs))
    )
    assert_close(our_scores, their_scores)


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "seed": 3, "temperature": 0.5}])
def test_speculation_never_changes_the_output(llm, model, single, sampling):
    call = single | sampling | {"max_new_tokens": 16, "repetition_penalty": 1.1}
    expected, before = llm.generate(**call), llm.stats()
    for speculation in (
        {"assistant_model": model, "assistant_confidence_threshold": 0.0},
        {"assistant_model": llm, "num_assistant_tokens_schedule": "heuristic"},
        {"assistant_early_exit": 1},
        {"prompt_lookup_num_tokens": 3},
    ):
        drafted = llm.stats().drafted_tokens
        assert_close(llm.generate(**call, **speculation), expected)
        assert llm.stats().drafted_tokens > drafted, list(speculation)
    assert llm.stats().accepted_tokens > before.accepted_tokens


def test_an_assistant_with_another_vocabulary_is_refused(llm, single, tmp_path):
    with pytest.raises(ValueError, match="share the model's tokenizer"):
        llm.generate(**single, assistant_model=save_tiny_model(tmp_path, vocab_size=300))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"num_return_sequences": 2}, "num_return_sequences"),
        ({"max_length": 3}, "max_length"),
        ({"do_sample": True, "temperature": 0.0}, "temperature"),
        ({"num_beams": 2, "streamer": hf.TextStreamer(None)}, "streamer"),
        ({"temprature": 1.0}, "temprature"),
        ({"attention_mask": torch.ones(2, 2)}, "attention mask"),
    ],
)
def test_validation(llm, single, call, message):
    with pytest.raises(ValueError, match=message):
        llm.generate(**single | call)


def test_a_checkpoint_with_no_tokenizer_takes_token_ids(model, tmp_path, single):
    model.save_pretrained(tmp_path)
    with LLM(tmp_path, dtype=torch.float32) as bare:
        call = single | {"max_new_tokens": 3}
        assert_same_output(bare.eval().generate(**call), model.generate(**call))
        with pytest.raises(ValueError, match="no tokenizer"):
            bare.submit("text")
