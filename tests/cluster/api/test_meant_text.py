"""The text that each front returns is what the model meant. A processor plays the model's part."""

import json
import random
import shutil

import pytest
import torch

from shoal.cluster.api.model import ServedModel
from shoal.cluster.client import Client
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Options
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import HELLO, WEATHER, Fronts, Settings, wait_for
from tests.cluster.plugins import say
from tests.hub_models import GPT2
from tests.models import BOS, EOS, PAD, save_tiny_model
from tests.tokenizer_files import remove_tokenizer, write_sentencepiece
from tests.worker.loading.edits import edit_config, edit_weights

SETTINGS = {
    "threads": 1,
    "num_blocks": 64,
    "logits_processors": {"say": "tests.cluster.plugins:say"},
}
PIECES, PADDED = 400, 416  # SentencePiece's vocabulary, and the model's


def saying(token_ids):
    call = {"name": "say", "args": {"token_ids": token_ids}}
    return {"logits_processors": [call], "max_new_tokens": len(token_ids), "temperature": 0}


class Everywhere:
    """One checkpoint behind HTTP, gRPC and `LLM`."""

    def __init__(self, folder, **settings):
        settings = SETTINGS | settings
        self.llm = LLM(folder, **settings)
        self.backend = EngineBackend(EngineSettings(model=str(folder), **settings))
        self.fronts = Fronts(self.backend, str(folder), **settings)
        self.client = Client(self.fronts.address)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for part in (self.client, self.fronts, self.backend.engine, self.llm):
            part.close()

    def ids(self, text):
        return self.llm.tokenizer.encode(text, add_special_tokens=False)

    def texts(self, prompt, **options):
        is_chat = not isinstance(prompt, str)
        body = {"messages" if is_chat else "prompt": prompt} | options
        [whole] = (self.fronts.chat if is_chat else self.fronts.complete)(**body)["choices"]
        pieces = [event["choices"][0] for event in self.fronts.events(**body)]
        return [
            whole["message"]["content"] if is_chat else whole["text"],
            "".join(p["delta"].get("content", "") if is_chat else p["text"] for p in pieces),
            self.client.generate(**body).choices[0].text,
            self.llm.submit(prompt, **options).result().text,
            self.llm.generate_batch([prompt], progress_bar=False, **options)[0].text,
        ]

    def text(self, prompt, **options):
        first, *others = self.texts(prompt, **options)
        assert others == [first] * len(others)
        return first


@pytest.fixture(scope="module")
def plain(tiny_llama):
    with Everywhere(tiny_llama) as served:
        yield served


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    """SentencePiece, with embeddings past its last token."""
    folder = tmp_path_factory.mktemp("pieces")
    save_tiny_model(folder, vocab_size=PADDED)
    remove_tokenizer(folder)
    write_sentencepiece(folder, PIECES)
    with Everywhere(folder) as served:
        yield served


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


ESCAPES = r'{"mar\u00e9e": "\u00C9 \ud83d\udc1f \/ \\/ \\\/ \" \b\f\n\r\t"}'


@pytest.mark.parametrize("shape", [{"json_object": True}, {"json_schema": {"type": "object"}}])
def test_json_may_hold_any_escape(plain, shape):
    assert plain.text(HELLO, **saying(plain.ids(ESCAPES)), structured_output=shape) == ESCAPES


def test_json_may_hold_escapes_that_are_whole_tokens():
    document = r'{"url": "https:\/\/example.org\/mar\u00e9e"}'
    with LLM(GPT2, max_model_len=128, **SETTINGS) as llm:
        ids = llm.tokenizer.encode(document)
        assert {":\\", r"\/"} <= {*llm.tokenizer.convert_ids_to_tokens(ids)}
        options = saying(ids) | {"structured_output": {"json_object": True}}
        assert llm.submit("JSON:", **options).result().text == document


@pytest.mark.parametrize("escape", [r"\x41", r"\ud83d ", r"\u00g9"])
def test_json_holds_no_other_escape(plain, escape):
    wanted = f'{{"a": "{escape}'
    shape = {"json_object": True}
    assert plain.text(HELLO, **saying(plain.ids(wanted)), structured_output=shape) != wanted


def test_json_within_a_grammar_may_hold_escapes(plain):
    shape, wanted = (
        {"grammar": 'start: "=" value\nvalue: %json {"type": "string"}'},
        r'="mar\u00e9e"',
    )
    assert plain.text(HELLO, **saying(plain.ids(wanted)), structured_output=shape) == wanted


def test_a_tools_arguments_may_hold_any_escape(plain):
    tool = {"type": "function", "function": WEATHER["function"] | {"parameters": {}}}
    tool["function"]["parameters"] = {"properties": {"city": {"type": "string"}}}
    call = r'{"name": "get_weather", "arguments": {"city": "Mar\u00e9e\/"}}'
    ids = [*plain.ids(f"<tool_call>\n{call}\n</tool_call>"), EOS]
    reply = plain.fronts.chat(tools=[tool], tool_choice="required", **saying(ids))
    [made] = reply["choices"][0]["message"]["tool_calls"]
    assert json.loads(made["function"]["arguments"]) == {"city": "Marée/"}


def test_the_tokenizers_eos_ends_a_reply_but_not_generate(folder):
    edit_config(folder, "generation_config.json", eos_token_id=PAD)
    with Everywhere(folder) as served:
        for end in (EOS, PAD):
            ids = [*served.ids("Yes"), end, *served.ids("user: No")]
            assert served.text(HELLO, **saying(ids)) == "Yes"
        ids = [*served.ids("Yes"), EOS, *served.ids("No")]
        assert served.text(HELLO, **saying(ids), eos_token_id=PAD) == "YesNo"
        copied = ServedModel.load(Settings(model=str(folder), generation_defaults=str(folder)))
        assert copied.defaults.fill(Options()).eos_token_id == [PAD, EOS]
        output = served.llm.generate(
            torch.tensor([[BOS]]), logits_processor=[say(ids)], max_new_tokens=len(ids)
        )
        assert output[0, 1:].tolist() == ids


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stop": "<s>"}, "ab"),
        ({"stop": "b<s>c"}, "a"),
        ({"stop": "<s>e"}, "abcd"),
        ({"stop": "<s>e", "include_stop_str_in_output": True}, "abcd<s>e"),
        ({"stop": "<s>z"}, "abcdef"),
        ({"stop": "<s>", "skip_special_tokens": False}, "ab"),
        ({"stop_regex": r"\<s\>[e-z]"}, "abcde"),
        ({"stop": ["<", "s"]}, "abcdef"),  # which the text does not hold
        ({"stop": "bc"}, "a"),  # which it does
        ({"stop": ["bc", "<s>z"]}, "a"),
        ({"stop_regex": "bc|<s>z"}, "abc"),
        ({"stop_regex": "<(s|pad)>"}, "ab"),
    ],
)
def test_a_stop_may_name_a_special_token(plain, options, expected):
    script = saying(plain.ids("ab<s>cd<s>ef"))
    assert plain.text(HELLO, **script, **options) == expected
    assert plain.text("Hi", **script, **options) == expected


def test_a_seed_of_minus_one_is_no_seed(plain, serve):
    options = {"temperature": 2.0, "max_new_tokens": 24, "min_new_tokens": 24}
    assert (
        len({*plain.texts("Hi", seed=-1, **options), *plain.texts("Hi", seed=-1, **options)}) == 10
    )
    assert plain.text("Hi", seed=-2, **options)
    used = plain.client.generate("Hi", seed=-1, **options)
    assert plain.text("Hi", seed=used.seed, **options) == used.choices[0].text
    prompt = torch.tensor([[BOS]])
    first, second = (plain.llm.generate(prompt, do_sample=True, seed=-1, **options) for _ in "12")
    assert not first.equal(second)
    seeded = serve(generation_defaults={"seed": 7})
    assert seeded.complete(prompt="Hi", seed=-1, temperature=1)["choices"][0]["seed"] not in (7, -1)


def test_a_chat_starts_with_no_space_and_a_completion_keeps_its_own(pieces):
    script = saying(pieces.ids("Hello there"))
    assert pieces.text(HELLO, **script) == "Hello there"
    assert pieces.text("I said", **script) == " Hello there"
    after_no_text = pieces.llm.submit([*pieces.ids("the"), PADDED - 1], **script)
    assert after_no_text.result().text == " Hello there"
    begun = [*HELLO, {"role": "assistant", "content": "I said"}]
    [choice] = pieces.fronts.chat(begun, continue_final_message=True, **script)["choices"]
    assert choice["message"]["content"] == " Hello there"
    assert pieces.text(HELLO, **script, structured_output={"regex": " .*"}) == " Hello there"


OLD_DEFAULTS = {
    "max_length": 20,
    "min_length": 0,
    "do_sample": False,
    "early_stopping": False,
    "num_beams": 1,
    "num_beam_groups": 1,
    "diversity_penalty": 0.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "length_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "bad_words_ids": None,
    "force_words_ids": [],
    "num_return_sequences": 1,
    "output_scores": False,
    "return_dict_in_generate": False,
    "remove_invalid_values": False,
    "num_assistant_tokens": 20,
    "assistant_lookbehind": 10,
    "use_cache": True,
}


@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_old_defaults_in_a_checkpoint_neither_refuse_nor_cut_a_chat(folder, name):
    edit_config(folder, name, **OLD_DEFAULTS)
    if name == "config.json":
        (folder / "generation_config.json").unlink()
    with Everywhere(folder) as served:
        words = "More than twenty tokens of an answer."
        script = saying([*served.ids(words), EOS]) | {"max_new_tokens": None}
        for content in ("", "A question of more than twenty tokens?"):
            assert served.text([{"role": "user", "content": content}], **script) == words


def test_a_checkpoints_own_max_length_shortens_and_never_refuses(folder):
    edit_config(folder, "generation_config.json", max_length=30)
    with Everywhere(folder) as served:
        script = saying([*served.ids("abcdef"), EOS]) | {"max_new_tokens": None}
        assert served.text("x" * 27, **script) == "abc"
        assert served.text("x" * 30, **script) == "abcdef"
        assert "max_length is 30" in served.fronts.refusal(prompt="x" * 30, max_length=30)


def check_offsets(text, logprobs, unseen):
    starts = logprobs["text_offset"]
    assert starts == sorted(starts)
    assert starts[-1] <= len(text)
    for token, start, end in zip(logprobs["tokens"], starts, [*starts[1:], len(text)], strict=True):
        if token.startswith("token_id:") or token in unseen:
            assert text[start:end].strip("\ufffd") == ""
        elif not token.startswith("bytes:"):
            assert token.strip().startswith(text[start:end].strip().strip("\ufffd")), (token, text)


@pytest.mark.parametrize("seed", range(12))
def test_offsets_index_the_text_that_is_returned(pieces, seed):
    draw = random.Random(seed)
    words = [pieces.ids(word) for word in ("the", "fox", "é", "🐟", "lazy dog", "lazy fox")]
    words += [[BOS], [PIECES + 1], [PADDED - 1], pieces.ids("🐟")[1:3]]
    prompt, script = ([i for _ in range(8) for i in draw.choice(words)] for _ in "12")
    for given in (prompt, "the  fox 🐟 é"):
        body = {"prompt": given, "logprobs": 0, "echo": seed % 3 > 0, "stop": "lazy dog"}
        body |= saying([*script, *pieces.ids("lazy dog")]) | {"token_healing": seed % 6 == 0}
        [whole] = pieces.fronts.complete(**body)["choices"]
        shows_bos = given is prompt and body["echo"]
        check_offsets(whole["text"], whole["logprobs"], [] if shows_bos else ["<s>"])
        parts = [event["choices"][0]["logprobs"] for event in pieces.fronts.events(**body)]
        for name, expected in whole["logprobs"].items():
            assert [item for part in parts for item in part[name]] == expected


def test_offsets_of_an_echo_that_the_tokenizer_would_spell_otherwise(gpt2):
    prompt = "  Hé  there<|endoftext|>\n\n 🐟"
    [choice] = gpt2.complete(prompt=prompt, echo=True, logprobs=0, max_tokens=0)["choices"]
    assert choice["text"] == prompt
    check_offsets(prompt, choice["logprobs"], [])


def test_an_assistant_drafts_where_prompt_lookup_finds_nothing(plain, tiny_llama):
    options = {"max_new_tokens": 6, "ignore_eos": True, "prompt_lookup_num_tokens": 3}
    options |= {"assistant_confidence_threshold": 0, "assistant_model": plain.llm}
    before = plain.llm.stats().accepted_tokens
    result = plain.llm.submit("abcdefg", **options).result()
    assert len({*result.token_ids, *result.prompt_ids}) == 13  # so there was nothing to look up
    wait_for(lambda: plain.llm.stats().accepted_tokens >= before + 4)
    with pytest.raises(InvalidRequest, match="assistant_model or assistant_early_exit"):
        plain.llm.submit("abc", assistant_model=plain.llm, assistant_early_exit=1)


def test_an_assistant_that_cannot_draft_is_reported(plain, tiny_llama, folder, caplog):
    edit_config(folder, max_position_embeddings=32)
    with Everywhere(tiny_llama, assistant_models={"short": str(folder)}) as served:
        for prompt, options in (("x" * 40, {}), ("x", {"num_beams": 2})):
            options |= {"max_new_tokens": 8, "temperature": 0}
            expected = plain.text(prompt, **options)
            assert served.text(prompt, assistant_model="short", **options) == expected
        wait_for(lambda: 'shoal_failed_drafts_total{owner="replica-0"} 6.0' in metrics(served))
    assert sum("too long for it" in line for line in caplog.messages) == 2  # once by each engine
    assert sum("beams" in line for line in caplog.messages) == 2


def test_an_assistant_that_fails_is_reported(tiny_llama, folder, caplog):
    names = ("model.norm.weight", "lm_head.weight")  # each stays finite, and their product does not
    edit_weights(folder, lambda tensors: [tensors[name].mul_(1e30) for name in names])
    with LLM(tiny_llama, **SETTINGS, assistant_models={"bad": str(folder)}) as llm:
        assert (
            len(
                llm.submit(
                    "x", assistant_model="bad", temperature=1, max_new_tokens=8, ignore_eos=True
                )
                .result()
                .token_ids
            )
            == 8
        )
        wait_for(lambda: llm.stats().failed_drafts == 1)
        runner = llm._engine.running.loop.factory._assistants["bad"]._engine._runner
        runner.run = lambda *_: 1 / 0
        assert llm.submit("x", assistant_model="bad", max_new_tokens=8).result().token_ids
        wait_for(lambda: llm.stats().failed_drafts == 2)
    assert "ZeroDivisionError" in caplog.text
    assert "goes on without its assistant_model: no token can be chosen" in caplog.text


def metrics(served):
    return served.fronts.http.get("/metrics").text


def test_every_reply_names_its_fingerprint(plain):
    expected, body = plain.llm.system_fingerprint, {"max_tokens": 2}
    replies = [plain.fronts.chat(**body), plain.fronts.complete(prompt="Hi", **body)]
    replies += plain.fronts.events(messages=HELLO, stream_options={"include_usage": True}, **body)
    assert {reply["system_fingerprint"] for reply in replies} == {expected}
    assert {r.system_fingerprint for r in plain.client.stream("Hi", max_new_tokens=2)} == {expected}
    assert plain.client.generate("Hi", max_new_tokens=2).system_fingerprint == expected
