"""Each family's tokens equal `generate()`'s, and no bit depends on how they were computed."""

import json
import shutil
from itertools import product

import pytest

from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.template import ChatTemplate
from shoal.engine.chat.wire import Message
from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.inputs import Inputs
from shoal.engine.parsing import validated
from shoal.engine.scheduling.scheduler import Scheduler
from shoal.engine.scheduling.sequence import Ticket
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.vision import operations
from shoal.worker.vision.families import image_markup
from shoal.worker.vision.families.qwen import QwenImages
from tests.vision_models import CHATS, FAMILIES, chat_of, picture
from tests.worker.loading.edits import edit_weights
from tests.worker.threads import ThreadRanks

SMALL = {"threads": 1, "block_size": 4, "num_blocks": 512, "max_model_len": 400}


def answers(llm, chats=CHATS, **options):
    options = {"max_new_tokens": 6, "logprobs": 0, "progress_bar": False} | options
    return [
        (result.prompt_ids, result.token_ids, [entry.logprob for entry in result.logprobs])
        for result in llm.generate_batch(chats, **options)
    ]


def use_small_blocks(monkeypatch):
    """So that a tiny tower's products and attention are divided too."""
    monkeypatch.setitem(operations._BLOCK_COST, "cpu", 0)
    monkeypatch.setattr(operations, "_LEAST_ROWS", 25)


def assert_like_transformers(ours, oracle, chats=CHATS):
    for (prompt, tokens, logprobs), chat in zip(ours, chats, strict=True):
        expected = oracle.answer(chat)
        assert (prompt, tokens) == expected[:2]
        assert logprobs == pytest.approx(expected[2], abs=1e-3)


@pytest.mark.parametrize("name", FAMILIES)
def test_chats_and_generate_equal_transformers(saved, name):
    oracle = saved(name)
    with LLM(oracle.folder, **SMALL) as llm:
        assert_like_transformers(answers(llm), oracle)
        assert llm.stats().encoded_images == 4
        inputs = oracle.inputs(*CHATS)
        expected = oracle.model.generate(**inputs, max_new_tokens=5)
        assert llm.generate(**inputs, max_new_tokens=5).tolist() == expected.tolist()


@pytest.mark.parametrize(
    "name", ["qwen3_5", "qwen3_vl_moe", "gemma3", "gemma4, bidirectional", "mistral3"]
)
def test_no_bit_depends_on_batch_chunks_cache_or_preemption(saved, name, monkeypatch):
    folder, schedule = saved(name).folder, Scheduler.schedule
    with LLM(folder, prefix_caching=False, speculation="off", **SMALL) as llm:
        expected = [answers(llm, [chat])[0] for chat in CHATS]

    def preempting(scheduler, **options):
        if scheduler.running and scheduler.num_steps % 7 == 6 and scheduler.num_preemptions < 12:
            scheduler.preempt(next(iter(scheduler.running)))
        return schedule(scheduler, **options)

    monkeypatch.setattr(Scheduler, "schedule", preempting)
    use_small_blocks(monkeypatch)
    with LLM(folder, **SMALL | {"max_batch_tokens": 3, "threads": 2}) as llm:
        assert answers(llm, CHATS * 2) == expected * 2
        assert answers(llm, CHATS[::-1]) == expected[::-1]
        stats = llm.stats()
        assert stats.cached_tokens
        assert stats.preemptions
        assert stats.encoded_images == 4


def template_of(oracle):
    tokenizer, settings = oracle.processor.tokenizer, EngineSettings(model="any")
    markup = image_markup(oracle.model.config, oracle.folder, settings, tokenizer)
    return ChatTemplate(tokenizer, [2], images=markup)


def first_logits(runner, inputs):
    scheduler = Scheduler(runner.capacity, image_encoder=runner.ranks[0].model.tower.start)
    sequence, rows = scheduler.add(Ticket(len(inputs.token_ids), 2), inputs), []
    while len(rows) < 2:
        assert not scheduler.images.encode_some()
        if (step := scheduler.schedule()).chunks:
            logits = runner.run(step.plan())
            scheduler.advance(step)
            for row in logits:
                rows.append(row.tolist())
                sequence.append(5)
    return rows


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_vl", "gemma4, per-layer inputs", "gemma3"])
def test_no_bit_depends_on_the_number_of_ranks(saved, name):
    template, chat = template_of(saved(name)), Chat([validated(Message, CHATS[1][0])])
    token_ids = template.encode(chat)
    inputs = Inputs(token_ids, images=template.place_images(chat, token_ids))
    one, two, three = (
        first_logits(ThreadRanks(saved(name).folder, ranks, "bfloat16"), inputs)
        for ranks in (1, 2, 3)
    )
    assert one == two == three


def test_a_rank_in_another_process_gets_the_features(saved):
    with LLM(saved("qwen3_vl").folder, tensor_parallel=2, **SMALL) as llm:
        assert_like_transformers(answers(llm), saved("qwen3_vl"))


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "gemma3", "gemma4, bidirectional"])
def test_on_plain_torch(saved, name, monkeypatch):
    monkeypatch.setenv("SHOAL_KERNELS", "reference")
    use_small_blocks(monkeypatch)
    with LLM(saved(name).folder, max_batch_tokens=7, **SMALL) as llm:
        assert llm.kernels == "torch"
        assert_like_transformers(answers(llm), saved(name))


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma4, per-layer inputs", "mistral3", "smolvlm"])
def test_a_prompt_has_the_tokens_that_the_processor_gives_at_any_size(saved, name):
    oracle, sides = saved(name), (1, 2, 7, 16, 33, 47, 160)
    template = template_of(oracle)
    for width, height in product(sides, sides):
        chat = chat_of("Look:\n", picture(0, width, height), "\n")
        asked = Chat([validated(Message, chat[0])])
        if name == "mistral3" and min(width, height) < 4 and 160 in (width, height):
            with pytest.raises(InvalidRequest, match=f"image 1: .* {width} by {height} pixels"):
                template.encode(asked)
            continue
        ours = template.encode(asked)
        assert ours == oracle.inputs(chat)["input_ids"][0].tolist(), (width, height)
        (placed,) = template.place_images(asked, ours)
        assert placed.num_tokens <= template.image_markup().family.max_tokens


def test_settings_of_the_image_processor_can_be_replaced(saved):
    oracle, crops = saved("gemma3"), {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}
    inputs = oracle.inputs(CHATS[0], **crops)
    assert len(inputs["pixel_values"]) == 3
    expected = oracle.model.generate(**inputs, max_new_tokens=6)[0].tolist()
    with LLM(oracle.folder, image_processor=crops, **SMALL) as llm:
        ((prompt, tokens, _),) = answers(llm, CHATS[:1])
    assert prompt + tokens == expected
    with pytest.raises(SetupError, match=r"image_processor: .* no setting 'max_pixles'"):
        LLM(oracle.folder, image_processor={"max_pixles": 5}, **SMALL)


@pytest.mark.parametrize("given", [{"size": {"longest_edge": 640}}, {"max_pixels": 640}])
@pytest.mark.parametrize("older", [{}, {"min_pixels": 256, "max_pixels": 2560}])
def test_qwen_s_largest_size_can_be_replaced_by_either_name(saved, older, given):
    oracle = saved("qwen3_vl")
    values = oracle.processor.image_processor.to_dict() | older
    family = QwenImages(oracle.model.config, values, given)
    assert family.layout(80, 80, "", None).grid == (3, 3)
    assert family.layout(1, 1, "", None).grid == (2, 2)


@pytest.mark.parametrize("holder", ["chat_template.json", "processor_config.json"])
def test_the_processor_s_template_comes_before_the_tokenizer_s(saved, tmp_path, holder):
    oracle = saved("idefics3")
    folder = shutil.copytree(oracle.folder, tmp_path / "copy")
    (folder / "preprocessor_config.json").unlink()
    oracle.processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    held = json.loads((folder / holder).read_text()) if (folder / holder).exists() else {}
    held["chat_template"] = oracle.processor.tokenizer.chat_template
    (folder / holder).write_text(json.dumps(held))
    with LLM(folder, **SMALL) as llm:
        assert_like_transformers(answers(llm, CHATS[:1]), oracle, CHATS[:1])


def test_an_image_of_one_token(saved):
    with LLM(saved("mistral3").folder, **SMALL) as llm:
        assert answers(llm, [chat_of(picture(0, 1, 1))])[0][1]


@pytest.mark.parametrize(
    ("name", "prefix", "published"),
    [
        ("gemma3", "vision_tower.", "vision_tower.vision_model."),
        ("gemma3", "vision_tower.", "model.vision_tower.vision_model."),
        ("mistral3", "vision_tower.", "model.vision_tower."),
    ],
)
def test_a_tower_under_the_names_that_other_versions_save(saved, tmp_path, name, prefix, published):
    def rename(tensors):
        own = [key for key in tensors if prefix in key]
        rests = (key.partition(prefix)[2].removeprefix("vision_model.") for key in own)
        tensors |= {
            published + rest: tensors.pop(key) for key, rest in zip(own, rests, strict=True)
        }

    edit_weights(shutil.copytree(saved(name).folder, tmp_path / "model"), rename)
    with LLM(tmp_path / "model", **SMALL) as llm:
        assert_like_transformers(answers(llm, CHATS[:1]), saved(name), CHATS[:1])
