"""Images beside the engine's other features, and checkpoints that cannot take them."""

import copy
import json
import shutil
import threading
from pathlib import Path

import peft
import pytest
import torch
from PIL import Image

from shoal.engine.errors import InvalidRequest, ShoalError
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.forecast import forecast
from shoal.worker.vision import slicing
from tests.cluster.api.fronts import wait_for
from tests.hub_models import whole_snapshot
from tests.vision_models import CHATS, chat_of, data_url, file_of, picture
from tests.worker.heads import always_drafting
from tests.worker.loading.edits import edit_config, edit_weights
from tests.worker.vision.test_families import SMALL, answers, assert_like_transformers


@pytest.fixture(scope="module")
def oracle(saved):
    return saved("qwen3_vl")


@pytest.fixture(scope="module")
def llm(oracle):
    with LLM(oracle.folder, **SMALL) as llm:
        yield llm


def encoded_by(llm, chat, **options):
    """How many images a chat has the tower encode, and how many of its tokens were cached."""
    before = llm.stats().encoded_images
    result = llm.submit(chat, max_new_tokens=2, **options).result(60)
    return llm.stats().encoded_images - before, result.cached_tokens


def test_an_image_is_encoded_once_for_each_salt_and_names_its_blocks(llm):
    chat = chat_of("Describe", picture(10), "in a few words.")
    assert encoded_by(llm, chat, cache_salt="a") == (1, 0)
    assert encoded_by(llm, chat, cache_salt="a")[1] > 40
    assert encoded_by(llm, chat_of("Name", picture(10)), cache_salt="a") == (0, 4)
    assert encoded_by(llm, chat, cache_salt="b") == (1, 0)
    other = chat_of("Describe", picture(11), "in a few words.")
    assert encoded_by(llm, other, cache_salt="a") == (1, 16)


def test_cached_blocks_need_no_features(oracle, monkeypatch):
    monkeypatch.setattr("shoal.engine.cache.image_room._MOST_CACHED_BYTES", 1)
    many = chat_of(*(picture(seed, 48, 48) for seed in range(5)), "Which is the largest?")
    with LLM(oracle.folder, **SMALL) as llm:
        assert llm._engine.running.ranks.capacity.feature_slots < 5 * 36
        assert answers(llm, [many])[0][1] == oracle.answer(many)[1]
        assert encoded_by(llm, many)[0] == 0


def test_every_way_to_give_an_image_gives_one_prompt(llm, tmp_path):
    data, path = file_of(picture(0)), tmp_path / "a picture.png"
    path.write_bytes(data)
    parts = [
        *({"type": "image", "image": each} for each in (picture(0), data, path, str(path))),
        *(
            {"type": "image", key: each}
            for key, each in (("path", str(path)), ("url", data_url(data)))
        ),
        *(
            {"type": "image_url", "image_url": url}
            for url in (data_url(data), {"url": data_url(data)})
        ),
    ]
    first, *others = answers(llm, [[{"role": "user", "content": [part]}] for part in parts])
    assert others == [first] * len(others)
    for part, message in [
        ({"type": "image", "path": str(tmp_path / "none.png")}, "No such file"),
        ({"type": "image", "url": "http://127.0.0.1:1/a.png"}, "image 1: no image is fetched"),
        ({"type": "image_url", "image_url": str(path)}, "starts with data:"),
    ]:
        with pytest.raises(InvalidRequest, match=message):
            llm.submit([{"role": "user", "content": [part]}])


def test_a_broken_image_fails_its_request_alone(llm):
    broken = chat_of("x")
    broken[0]["content"].append({"type": "image", "image": file_of(picture(20))[:-900]})
    chats = [CHATS[0], broken, chat_of(picture(21))]
    first, error, last = llm.generate_batch(chats, max_new_tokens=3, return_exceptions=True)
    assert isinstance(error, InvalidRequest)
    assert "its file is broken" in str(error)
    assert len(first.token_ids) == len(last.token_ids) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 3, "num_return_sequences": 2},
        {"guidance_scale": 1.5, "negative_prompt_ids": torch.tensor([[5, 6, 7]])},
        {"prompt_lookup_num_tokens": 3},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generate_s_strategies(saved, options):
    oracle = saved("gemma3")
    inputs, lookup = oracle.inputs(CHATS[1]), "prompt_lookup_num_tokens"
    plain = {name: value for name, value in options.items() if name != lookup}
    expected = oracle.model.generate(**inputs, max_new_tokens=8, **plain)
    with LLM(oracle.folder, **SMALL) as llm:
        assert llm.generate(**inputs, max_new_tokens=8, **options).tolist() == expected.tolist()


def test_choices_and_an_assistant_share_one_encoding(llm, oracle):
    chat, sampled = chat_of(picture(30), "Go on."), {"do_sample": True, "seed": 3}
    before = llm.stats()
    many = llm.submit(chat, max_new_tokens=8, num_return_sequences=3, **sampled).result(60)
    assert len({tuple(choice.token_ids) for choice in many.choices}) == 3
    assisted = llm.submit(chat, max_new_tokens=8, assistant_model=oracle.model, **sampled).result(
        60
    )
    assert assisted.token_ids == many.token_ids
    wait_for(lambda: llm.stats().drafted_tokens > before.drafted_tokens)
    assert llm.stats().encoded_images == before.encoded_images + 1


def test_prompt_logprobs(llm, oracle, saved):
    chat = chat_of("a" * 110, picture(31), "b")  # the image lies across two of the scored pieces
    inputs = oracle.inputs(chat)
    rows = oracle.model(**inputs).logits[0, :-1].log_softmax(1)
    expected = rows.gather(1, inputs["input_ids"][0, 1:, None]).flatten().tolist()
    result = llm.submit(chat, max_new_tokens=1, prompt_logprobs=0).result(60)
    assert [each.logprob for each in result.prompt_logprobs[1:]] == pytest.approx(
        expected, abs=1e-3
    )
    refusal = pytest.raises(InvalidRequest, match="prompt_logprobs: not supported with images")
    with LLM(saved("gemma3").folder, **SMALL) as gemma, refusal:
        gemma.submit(chat, prompt_logprobs=0)


def test_generate_refuses_tensors_that_do_not_suit_the_prompt(llm, oracle):
    inputs = dict(oracle.inputs(CHATS[0]))
    for changes, message in [
        ({"image_grid_thw": None}, "image_grid_thw: this model needs it"),
        ({"input_ids": inputs["input_ids"].clamp(max=100)}, r"take \[15\] tokens.* have \[0\]"),
        ({"pixel_values": inputs["pixel_values"][:, :7]}, "could not be encoded"),
        ({"pixel_values_videos": inputs["pixel_values"]}, "pixel_values_videos"),
        ({"token_healing": True}, "token_healing: not supported"),
    ]:
        with pytest.raises(ShoalError, match=message):
            llm.generate(**inputs | changes, max_new_tokens=1)


def test_a_quantized_decoder_keeps_its_tower_in_floats(oracle):
    with LLM(oracle.folder, quantization="int8", kv_cache_dtype="int8", **SMALL) as llm:
        rounded = answers(llm, max_new_tokens=1, logprobs=0)
    for (_, _, (logprob,)), chat in zip(rounded, CHATS, strict=True):
        assert 0 < abs(logprob - oracle.answer(chat, 1)[2][0]) < 0.5


def test_a_checkpoint_whose_tower_is_quantized_too(oracle, tmp_path):
    folder = Path(shutil.copytree(oracle.folder, tmp_path / "model"))
    rounded = oracle._replace(model=copy.deepcopy(oracle.model))

    def quantize(tensors):
        for name, weight in rounded.model.state_dict().items():
            if name.endswith(("attn.qkv.weight", "self_attn.o_proj.weight")):
                tensors[name] = weight.to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = torch.ones(1, 1)
                weight.copy_(tensors[name].float())

    edit_weights(folder, quantize)
    edit_config(
        folder, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]}
    )
    with LLM(folder, **SMALL) as llm:
        assert_like_transformers(answers(llm), rounded)


def test_a_draft_head_changes_no_answer(saved, tmp_path):
    folder = Path(shutil.copytree(saved("qwen3_5").folder, tmp_path / "model"))

    def add_head(tensors):
        own = {name.partition(".layers.1.")[2]: x for name, x in tensors.items()}
        tensors |= {f"mtp.layers.0.{name}": x.clone() for name, x in own.items() if name}
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors[f"mtp.{name}.weight"] = torch.zeros(96)
        tensors["mtp.fc.weight"] = torch.eye(96, 192)

    edit_weights(folder, add_head)
    with LLM(folder, speculation="off", **SMALL) as llm:
        expected = answers(llm)
    with always_drafting() as drafts, LLM(folder, draft_head="mtp", **SMALL) as llm:
        assert answers(llm) == expected
    assert drafts


def test_an_adapter_of_the_decoder_shares_the_features(oracle, tmp_path):
    def adapted(name, targets):
        config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        model = peft.get_peft_model(copy.deepcopy(oracle.model), config).eval()
        model.save_pretrained(tmp_path / name)
        return model

    tuned = oracle._replace(model=adapted("decoder", ["q_proj", "down_proj"]))
    with LLM(oracle.folder, adapters={"tuned": str(tmp_path / "decoder")}, **SMALL) as llm:
        assert_like_transformers(answers(llm, adapter="tuned"), tuned)
        assert_like_transformers(answers(llm), oracle)
        assert llm.stats().encoded_images == 4
    adapted("tower", ["q_proj", "qkv"])
    with pytest.raises(ShoalError, match="visual"):
        LLM(oracle.folder, adapters={"tuned": str(tmp_path / "tower")}, **SMALL)


def test_streams_go_on_between_the_slices_of_an_image(oracle, monkeypatch):
    advance, seen = slicing.SlicedWork.advance, []

    def watched(work, wait_s):
        work._turns.is_read.wait()
        seen.append(llm.stats().generated_tokens)
        return advance(work, wait_s)

    monkeypatch.setattr(slicing.SlicedWork, "advance", watched)
    with LLM(oracle.folder, max_batch_tokens=4, speculation="off", **SMALL) as llm:
        stream = llm.submit([5, 6], max_new_tokens=390, ignore_eos=True)
        llm.submit(chat_of(picture(40, 48, 48)), max_new_tokens=1).result(60)
        stream.cancel()
    assert len(seen) > 8
    assert seen == sorted(set(seen))


def test_an_image_is_abandoned_with_its_request_or_its_engine(oracle, monkeypatch):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name == "shoal-image"]

    with LLM(oracle.folder, **SMALL) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(slicing.SlicedWork, "advance", lambda work, wait_s: False)
            handle = llm.submit(CHATS[0])
            wait_for(threads)
            handle.cancel()
            wait_for(lambda: not threads())
        assert encoded_by(llm, CHATS[0]) == (1, 0)
        monkeypatch.setattr(slicing.SlicedWork, "advance", lambda work, wait_s: False)
        llm.submit(CHATS[2])
        wait_for(threads)
    wait_for(lambda: not threads())


def test_new_weights_bring_a_new_tower(saved):
    oracle = saved("idefics3")
    with LLM(oracle.folder, **SMALL) as llm:
        before, tensors = answers(llm), oracle.model.state_dict()
        llm.update_weights([(n, -x if "connector" in n else x) for n, x in tensors.items()])
        assert answers(llm) != before
        llm.update_weights(oracle.folder)
        llm.sleep()
        llm.wake()
        assert answers(llm) == before


def _drop_tower(folder):
    edit_weights(folder, lambda x: [x.pop(name) for name in list(x) if "visual" in name])


def _spoil_processor(text):
    return lambda folder: (folder / "preprocessor_config.json").write_text(text)


@pytest.mark.parametrize(
    ("change", "settings", "refusal"),
    [
        (lambda folder: None, {"images": "off"}, "started with images off"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no image processor"),
        (_spoil_processor("{"), {}, "is not valid JSON"),
        (_spoil_processor(json.dumps({"size": "large"})), {}, "image processor"),
        (_spoil_processor('{"image_mean": ["a", 0, 0]}'), {}, "without a vision tower"),
        (_drop_tower, {}, "without a vision tower"),
    ],
)
def test_text_is_served_without_the_tower(llm, oracle, tmp_path, change, settings, refusal):
    change(folder := Path(shutil.copytree(oracle.folder, tmp_path / "model")))
    with LLM(folder, **SMALL | settings) as bare:
        assert answers(bare, ["Hello"]) == answers(llm, ["Hello"])
        assert bare.get_memory_footprint() < llm.get_memory_footprint()
        with pytest.raises(InvalidRequest, match=refusal):
            bare.submit(CHATS[0])
        with pytest.raises(InvalidRequest, match="pixel_values: not supported"):
            bare.generate(**oracle.inputs(CHATS[0]))


def test_the_plan_counts_the_tower(oracle):
    def plan(size=1 << 32, **settings):
        settings = EngineSettings(
            model=str(oracle.folder), dtype="float32", tensor_parallel=2, **settings
        )
        return forecast(settings, size).memory_plan

    (first, second), (bare, _) = plan().usage, plan(images="off").usage
    assert first.weights - bare.weights == 4 * sum(
        x.numel() for x in oracle.model.model.visual.parameters()
    )
    assert first.images > 4 * 3 * 96 * plan().capacity.feature_slots
    assert second.images == bare.images == 0
    vast = {"size": {"shortest_edge": 256, "longest_edge": 1 << 26}}
    lowered = plan(
        image_processor=vast, hf_overrides={"text_config": {"max_position_embeddings": 1 << 17}}
    )
    assert f"images are limited to {lowered.capacity.max_image_tokens}" in str(lowered.notes)


def test_a_real_model_on_a_real_picture():
    if whole_snapshot("HuggingFaceTB/SmolVLM-256M-Instruct") is None:
        pytest.skip("the Hub and its cache have no SmolVLM-256M-Instruct")
    samples = pytest.importorskip("matplotlib.cbook")
    portrait = Image.open(samples.get_sample_data("grace_hopper.jpg"))
    one_tile = {"size": {"longest_edge": 512}}
    with LLM("HuggingFaceTB/SmolVLM-256M-Instruct", image_processor=one_tile, num_blocks=32) as llm:
        result = llm.submit(chat_of(portrait, "What is behind the person?"), max_new_tokens=12)
        assert "flag" in result.result(300).text.lower()
