"""After an update, a model answers as one that was started with the new weights."""

import gc
import json
import os
import runpy
import shutil
import threading
import weakref
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal.engine.errors import SetupError, Unavailable
from shoal.worker import LLM
from shoal.worker.loading.scratch import Scratch
from tests.models import byte_tokenizer, save_tiny_model
from tests.pooled_models import save_embedder
from tests.vision_models import chat_of, picture, save_vision_model
from tests.worker.families import CASES, save_case, save_family
from tests.worker.heads import save_with_eagle3
from tests.worker.loading.edits import edit_config, open_folder

SETTINGS = {"block_size": 4, "num_blocks": 256, "max_batch_tokens": 16, "threads": 1}
PROMPT = list(range(5, 30))


def answer(llm):
    result = llm.submit(PROMPT, max_new_tokens=6, logprobs=1, ignore_eos=True).result(60)
    return result.token_ids, [each.logprob for each in result.logprobs]


def fresh(folder, **settings):
    with LLM(folder, **SETTINGS | settings) as llm:
        return answer(llm), llm.system_fingerprint


def state(llm):
    return answer(llm), llm.system_fingerprint


@torch.no_grad()
def train(model, folder):
    for parameter in model.parameters():
        parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    old, new = tmp_path_factory.mktemp("old"), tmp_path_factory.mktemp("new")
    save_tiny_model(old, tie_word_embeddings=True)
    return old, new, save_tiny_model(new, seed=1, tie_word_embeddings=True)


def test_two_ranks_update_sleep_and_wake_in_the_same_processes(folders, tmp_path):
    old, new, model = folders
    before, after = fresh(old), fresh(new)
    assert before[0] != after[0]
    with LLM(old, tensor_parallel=2, **SETTINGS) as llm:
        pids = [rank.pid for rank in llm._engine.running.ranks.ranks]
        assert state(llm) == before
        llm.update_weights(shutil.copytree(new, tmp_path / "step"))
        shutil.rmtree(tmp_path / "step")
        assert llm.submit(PROMPT, max_new_tokens=1).result(60).cached_tokens == 0
        assert state(llm) == after
        llm.sleep()
        with pytest.raises(Unavailable, match="wake"):
            answer(llm)
        llm.wake()
        assert state(llm) == after
        llm.sleep()
        llm.update_weights(old)
        llm.wake()
        assert state(llm) == before
        llm.update_weights(model.named_parameters())
        assert state(llm) == after
        assert [rank.pid for rank in llm._engine.running.ranks.ranks] == pids
        assert llm.stats().served == 6
        copy = llm._engine.running.checkpoint.folder
    assert not copy.exists()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {}),
        ("qwen3_next", {"quantization": "int8"}),
        ("gemma3", {"dtype": "bfloat16"}),
        ("gpt2", {}),
        ("t5", {"max_batch_tokens": 32}),
    ],
)
def test_a_trainers_tensors_equal_its_saved_folder(family, settings, tmp_path):
    model = (save_case if family in CASES else save_family)(tmp_path / "old", family)
    train(model, tmp_path / "new")
    with LLM(tmp_path / "old", **SETTINGS | settings) as llm:
        before, expected = answer(llm), fresh(tmp_path / "new", **settings)[0]
        assert before != expected
        llm.update_weights((f"module.{n}", t) for n, t in model.state_dict().items())
        assert answer(llm) == expected
        llm.update_weights(tmp_path / "old")
        assert answer(llm) == before
        llm.update_weights(model.named_parameters())
        assert answer(llm) == expected


def test_tensors_that_are_left_out_keep_their_values(folders, tmp_path, monkeypatch):
    monkeypatch.setattr("shoal.worker.updates.tensors._SHARD_BYTES", 100_000)
    old, _, trained = folders
    model = AutoModelForCausalLM.from_pretrained(old)
    with LLM(old, **SETTINGS) as llm:
        for name in "model.layers.1.mlp.up_proj.weight", "lm_head.weight":
            llm.update_weights({name: trained.state_dict()[name]})
            model.state_dict()[name].copy_(trained.state_dict()[name])
        assert len([*llm._engine.running.checkpoint.folder.glob("*.safetensors")]) > 2
        model.save_pretrained(tmp_path)
        assert answer(llm) == fresh(tmp_path)[0]
        ids = torch.tensor([PROMPT])
        asked = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_hidden_states": True}
        ours, theirs = (m.generate(ids, **asked).hidden_states[0][-1] for m in (llm, model))
        torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_bad_update_is_refused_whole(folders, tmp_path):
    old, new, model = folders
    good, norm = list(model.named_parameters())[:-1], "model.norm.weight"

    def edited(name, edit):
        edit(folder := shutil.copytree(new, tmp_path / name))
        return folder

    def with_config(**values):
        config = json.loads((new / "config.json").read_text()) | values
        return lambda folder: (folder / "config.json").write_text(json.dumps(config))

    def without_norm(folder):
        model.save_pretrained(folder, state_dict=dict(good))

    updates = {
        "must have": [*good, (norm, torch.ones(3))],
        "NaN": [*good, (norm, torch.full([96], torch.nan))],
        "no weight named 'other'": [*good, ("other", torch.ones(96))],
        "cannot be torch.int64": [*good, (norm, torch.ones(96, dtype=torch.int64))],
        "not all here": [*good, (norm, torch.ones(96, device="meta"))],
        "twice": good * 2,
        "tied": [*good, ("lm_head.weight", torch.ones(259, 96))],
        "no tensors": [],
        "a name and a tensor": model.parameters(),
        "not a folder": tmp_path / "none",
        "rms_norm_eps": edited("eps", with_config(rms_norm_eps=0.1)),
        "lacks the weight": edited("norm", without_norm),
        "not a whole": edited("cut", lambda f: (f / "model.safetensors").write_bytes(b"x" * 99)),
        "chat template": edited("chat", lambda f: (f / "chat_template.jinja").write_text("{{1}}")),
    }
    with LLM(old, **SETTINGS) as llm:
        before, loop = state(llm), llm._engine.running.loop
        for cause, update in updates.items():
            with pytest.raises(SetupError, match=cause):
                llm.update_weights(update)
        assert (state(llm), llm._engine.running.loop) == (before, loop)


def test_the_overrides_apply_to_new_weights_too(folders, tmp_path):
    old, new = (shutil.copytree(each, tmp_path / each.name) for each in folders[:2])
    for folder in (old, new):
        edit_config(folder, architectures=["LlamaForRanking"])
    with LLM(old, hf_overrides={"architectures": ["LlamaForCausalLM"]}, **SETTINGS) as llm:
        first, digest = llm._engine.running.ranks.checkpoint, open_folder(folders[1]).digests[1]
        assert first.with_weights_of(str(new)).digests[1] == digest  # as a server takes them
        before = answer(llm)
        llm.update_weights(new)
        assert answer(llm) != before


def test_each_config_may_name_its_own_weights(folders, tmp_path):
    old, new = (shutil.copytree(each, tmp_path / each.name) for each in folders[:2])
    for folder in (old, new):
        (folder / "model.safetensors").rename(folder / f"{folder.name}.safetensors")
        edit_config(folder, transformers_weights=f"{folder.name}.safetensors")
    with LLM(old, **SETTINGS) as llm:
        before = answer(llm)
        llm.update_weights(folders[2].named_parameters())
        after = answer(llm)
        assert after != before
        for folder, expected in ((folders[0], before), (new, after)):
            llm.update_weights(folder)
            assert answer(llm) == expected


def test_an_open_request_ends_on_its_weights_and_a_new_one_waits(folders):
    old, new, _ = folders
    stepping, go_on = threading.Event(), threading.Event()

    def hold(ids, scores):
        stepping.set()
        assert go_on.wait(60)
        return scores

    with LLM(old, **SETTINGS) as llm:
        before = answer(llm)
        handle = llm.submit(PROMPT, max_new_tokens=6, ignore_eos=True, logits_processor=[hold])
        assert stepping.wait(60)
        (updating := threading.Thread(target=llm.update_weights, args=[new])).start()
        while not llm._engine.weights.gate._is_shut:
            updating.join(0.01)
        go_on.set()
        assert answer(llm) == fresh(new)[0]
        assert handle.result().token_ids == before[0]
        updating.join()


def test_sleep_frees_everything_and_outlasts_a_trainer_that_saves_over_the_folder(tmp_path):
    model = save_tiny_model(tmp_path)
    with LLM(tmp_path, **SETTINGS) as llm:
        before, rank = state(llm), llm._engine.running.ranks.leader
        held = [weakref.ref(each) for each in (rank.model, rank.pool)]
        del rank
        gc.disable()
        try:
            llm.sleep()
            assert [each() for each in held] == [None, None]
        finally:
            gc.enable()
        train(model, tmp_path)
        llm.wake()
        assert state(llm) == before
        llm.update_weights(tmp_path)
        assert state(llm) == fresh(tmp_path)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_wake_that_finds_no_memory_can_be_tried_again(folders, monkeypatch, ranks):
    with LLM(folders[0], tensor_parallel=ranks, **SETTINGS) as llm:
        before = answer(llm)
        llm.sleep()
        with monkeypatch.context() as patch:
            patch.setattr("shoal.worker.devices.cpu.host_memory", lambda: (2**30, 1000))
            with pytest.raises(SetupError, match="memory"):
                llm.wake()
        llm.wake()
        assert answer(llm) == before


def test_a_draft_head_of_its_own_stays(tmp_path):
    save_with_eagle3(tmp_path, "llama")
    train(model := AutoModelForCausalLM.from_pretrained(tmp_path), tmp_path / "new")
    with LLM(tmp_path, draft_head=str(tmp_path / "head"), **SETTINGS) as llm:
        llm.update_weights(model.named_parameters())
        assert llm._engine.running.ranks.head
        assert answer(llm) == fresh(tmp_path / "new")[0]


def test_images_need_no_file_of_the_first_folder(tmp_path):
    oracle, chat = save_vision_model(tmp_path / "old", "smolvlm"), chat_of("a", picture(1))
    with LLM(oracle.folder, threads=1, num_blocks=256) as llm:
        train(oracle.model, tmp_path / "new")
        llm.update_weights(oracle.model.named_parameters())
        shutil.rmtree(oracle.folder)
        assert llm.submit(chat, max_new_tokens=6).result(60).token_ids == oracle.answer(chat)[1]


def test_the_names_of_sentence_transformers(tmp_path):
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling

    model = save_embedder(tmp_path, "bert", Pooling(60), Dense(60, 8))
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    with LLM(tmp_path, threads=1) as llm:
        llm.update_weights(model.named_parameters())
        assert llm.embed("text") == pytest.approx(model.encode("text"), abs=1e-5)


def test_the_copies_of_a_killed_process_go_with_the_next_update(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    used, left = Scratch(), tmp_path / "shoal-scratch-left"
    left.mkdir()
    for folder in (used.path, left):
        os.utime(folder, (0, 0))
    newest = Scratch()
    assert {*tmp_path.iterdir()} == {used.path, newest.path}


def test_the_example_learns(capsys):
    runpy.run_path(Path(__file__).parents[3] / "examples" / "reinforce.py", run_name="__main__")
    rewards = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert rewards[0] < 0.6
    assert rewards[-1] > 0.9
