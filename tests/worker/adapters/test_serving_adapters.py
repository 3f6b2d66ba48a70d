"""Adapters beside the engine's other features, and as they come and go."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal.engine.errors import InvalidRequest, NotFound
from shoal.worker import LLM
from shoal.worker.adapters import copies
from tests.worker.heads import always_drafting, save_with_last_layer_as_head
from tests.worker.lora import PROMPTS, answers, assert_like_peft, edited, save_adapter

IDS = torch.tensor([PROMPTS[0]])


@contextmanager
def serve(folder, **settings):
    with LLM(folder, **{"threads": 1, "num_blocks": 64} | settings) as llm:
        yield llm


def test_each_request_of_a_batch_gets_the_bits_that_it_gets_alone(llm, tiny):
    models = {**tiny.models, None: tiny.model}
    together = assert_like_peft(llm, models)
    for name, prompt, answer in zip(models, PROMPTS, together, strict=True):
        assert answers(llm, [name], [prompt], cache_salt="alone") == [answer]


def test_two_processes_give_those_bits_too(llm, tiny):
    names = ["a", None, "c", "b"]
    with serve(tiny.folder, tensor_parallel=2, max_adapters=2, adapters=tiny.sources) as divided:
        assert answers(divided, names) == answers(llm, names)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"guidance_scale": 2.0},
        {"prompt_lookup_num_tokens": 3},
        {"assistant_early_exit": 1},
    ],
    ids=str,
)
def test_generate(llm, tiny, options):
    options = {"input_ids": IDS.repeat(1, 2), "max_new_tokens": 10, **options}
    ours = llm.generate(adapter="c", **options)
    options.pop("assistant_early_exit", None)
    assert ours.tolist() == tiny.models["c"].generate(**options).tolist()
    assert ours.tolist() != llm.generate(**options).tolist()


def test_transformers_own_modules_cannot_give_its_hidden_states(llm):
    with pytest.raises(InvalidRequest, match="output_hidden_states cannot be used with an adapter"):
        llm.generate(IDS, adapter="a", output_hidden_states=True, return_dict_in_generate=True)


def test_a_draft_head_changes_no_answer(tmp_path):
    save_with_last_layer_as_head(tmp_path / "model", "glm4_moe")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    models = {"a": save_adapter(tmp_path / "a", model, size=0.02), None: model}
    with serve(tmp_path / "model", adapters={"a": str(tmp_path / "a")}) as llm:
        with always_drafting() as drafts:
            assert_like_peft(llm, models)
        assert drafts


def test_a_name_that_is_loaded_again_shares_no_blocks_with_what_it_was(llm, tiny):
    def cached(name):
        return llm.submit(PROMPTS[2] * 3, max_new_tokens=1, adapter=name).result().cached_tokens

    assert [cached(None), cached("a"), cached("a")] == [0, 0, 32]
    llm.load_adapter("x", tiny.sources["a"])
    assert cached("x") == 32
    llm.load_adapter("x", tiny.sources["b"])
    assert cached("x") == 0
    llm.unload_adapter("x")
    for call in (lambda: cached("x")), (lambda: llm.unload_adapter("x")):
        with pytest.raises(NotFound, match="'x' is not loaded; there are: a, b, c"):
            call()


def test_a_request_outlives_its_adapters_name_and_folder(llm, tiny, tmp_path):
    adapted = save_adapter(tmp_path / "x", tiny.model, seed=7)
    llm.load_adapter("x", tmp_path / "x")
    digest = llm.adapters["x"]
    shutil.rmtree(tmp_path / "x")
    handle = llm.submit(PROMPTS[0], adapter="x", max_new_tokens=60, ignore_eos=True)
    llm.unload_adapter("x")
    expected = adapted.generate(input_ids=IDS, max_new_tokens=60, eos_token_id=None)
    assert handle.result().token_ids == expected[0, IDS.shape[1] :].tolist()
    answers(llm, [None])
    assert digest not in llm.stats().adapters


def test_many_names_take_turns_in_a_few_slots(tiny, tmp_path):
    sources = {}
    for index in range(24):
        sources[str(index)] = str(shutil.copytree(tiny.sources["a"], tmp_path / str(index)))
        with edited(tmp_path / str(index)) as (config, _):
            config["lora_alpha"] = 1 + index / 8
    names, prompts = [*sources] * 2, [PROMPTS[1]] * 48
    with serve(tiny.folder, adapters=sources) as roomy:
        expected = answers(roomy, names, prompts)
        assert len(roomy.stats().adapters) == 24
    assert len({str(each) for each in expected}) == 24
    with serve(tiny.folder, adapters=sources, max_adapters=3) as llm:
        assert answers(llm, names, prompts) == expected
        assert len(llm.stats().adapters) == 3


def test_one_outlasts_its_folder_and_the_table_that_was_saved_with_it(tiny, tmp_path):
    adapted = save_adapter(tmp_path / "x", tiny.model, seed=7)
    base = adapted.get_base_model()
    with serve(tiny.folder, adapters={"x": str(tmp_path / "x")}) as llm:
        shutil.rmtree(tmp_path / "x")
        table = base.lm_head.base_layer.weight.mul_(2)
        llm.update_weights({"lm_head.weight": table})
        assert_like_peft(llm, {"x": adapted, None: tiny.model}, prompts=PROMPTS[:1])
        copy = llm._engine.running._copies.find(llm.adapters["x"])
        assert copy.exists()
    assert not copy.parent.exists()


def test_the_copies_that_were_used_longest_ago_make_room(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "_LEAST_BYTES", 10**7)
    monkeypatch.setattr(copies, "MOST_BYTES", 2 * 10**7)
    kept, folder = copies.AdapterCopies(tmp_path), Path(tiny.sources["a"])
    for age, digest in enumerate("ab"):
        kept.keep(digest, folder)
        os.utime(tmp_path / digest, (age, age))
    kept.find("a")
    kept.keep("c", folder)
    assert [digest for digest in "abc" if kept.find(digest)] == ["a", "c"]


def test_changed_files_with_no_copy_fail_only_their_own_requests(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(copies, "MOST_BYTES", 0)
    sources = {"b": tiny.sources["b"], "x": str(shutil.copytree(tiny.sources["a"], tmp_path / "x"))}
    with serve(tiny.folder, adapters=sources, max_adapters=1) as llm:
        with edited(tmp_path / "x") as (config, _):
            config["lora_alpha"] += 1
        failing = llm.submit(PROMPTS[0], adapter="x")
        assert_like_peft(llm, {"b": tiny.models["b"], None: tiny.model})
        with pytest.raises(InvalidRequest, match=r"'x' cannot be used: its files have changed"):
            failing.result()


def test_they_come_back_after_sleep_and_on_new_weights(llm, tiny):
    with serve(tiny.folder, adapters=tiny.sources) as own:
        own.sleep()
        own.update_weights(tiny.folder)
        own.wake()
        assert answers(own, ["a", "b"]) == answers(llm, ["a", "b"])


def test_the_plan_counts_their_room(tiny):
    def usage(**settings):
        with serve(tiny.folder, **settings) as llm:
            return llm._engine.running.ranks.memory_plan.usage[0]

    assert usage(adapter_memory="9MiB").total - usage(max_adapters=0).total == 9 << 20
