"""`LLM.embed` beside sentence-transformers, on tiny random checkpoints."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
)
from transformers import AutoModel, AutoModelForMaskedLM

from shoal.engine.errors import InvalidRequest, SetupError
from shoal.worker import LLM
from tests.cluster.api.fronts import wait_for
from tests.pooled_models import TEXTS, edit_json, save_embedder, save_transformer

MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
PROMPTS = {"query": "Find this: ", "passage": "Keep: "}
LONG = "The sea is wide. " * 12


def load(folder, **settings):
    return LLM(folder, **{"threads": 1} | settings)


def assert_close(ours, theirs):
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, theirs, atol=3e-5 * np.abs(theirs).max())


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    theirs = save_embedder(folder, "bert", prompts=PROMPTS)
    with load(folder) as llm:
        yield llm, theirs


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet", "modernbert"]
)
def test_an_encoder_with_no_modules_is_mean_pooled(tmp_path, family):
    save_transformer(tmp_path, family)
    texts = [*TEXTS, LONG[:150]]  # further than MPNet's last bucket
    with load(tmp_path) as llm:
        assert_close(llm.embed(texts), SentenceTransformer(str(tmp_path)).encode(texts))


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode(tmp_path, family, include_prompt):
    hidden = 60 if family == "bert" else 96
    theirs = save_embedder(tmp_path, family, Pooling(hidden, MODES, include_prompt))
    with load(tmp_path) as llm:
        assert_close(llm.embed(TEXTS, prompt="Find: "), theirs.encode(TEXTS, prompt="Find: "))


@pytest.mark.parametrize("safetensors", [True, False])
def test_the_modules_after_pooling(tmp_path, safetensors):
    modules = [
        Pooling(60, "cls"),
        Dense(60, 40),
        Dropout(),
        Dense(40, 40, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        LayerNorm(40),
        Dense(40, 24, activation_function=torch.nn.Sigmoid(), use_residual=True),
        Normalize(),
    ]
    torch.nn.init.normal_(modules[4].norm.bias)
    theirs = save_embedder(tmp_path / "a", "bert", *modules, truncate_dim=20)
    theirs.save(str(tmp_path / "b"), safe_serialization=safetensors, create_model_card=False)
    with load(tmp_path / "b") as llm:
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))


def test_the_layout_of_older_versions(tmp_path):
    save_transformer(tmp_path, "bert")
    (tmp_path / "1_Pooling").mkdir()
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True}
    files = {
        "modules.json": [
            {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{kind}"}
            for i, (kind, path) in enumerate(paths.items())
        ],
        "1_Pooling/config.json": {"word_embedding_dimension": 60, **flags},
        "sentence_bert_config.json": {"max_seq_length": 40, "do_lower_case": True},
        "config_sentence_transformers.json": {"prompts": PROMPTS, "default_prompt_name": "query"},
    }
    for name, values in files.items():
        (tmp_path / name).write_text(json.dumps(values))
    theirs = SentenceTransformer(str(tmp_path))
    with load(tmp_path) as llm:
        assert_close(llm.embed(TEXTS, truncate=True), theirs.encode(TEXTS))
        assert_close(llm.embed(TEXTS[:2], prompt=""), theirs.encode(TEXTS[:2], prompt=""))
        with pytest.raises(InvalidRequest, match=r"texts\.2: .* 95 tokens.* 40 tokens"):
            llm.embed(TEXTS)
    theirs.max_seq_length = 100
    with load(tmp_path, max_model_len=100) as llm:
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))


def test_a_transformer_in_a_subfolder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "cache")
    save_embedder(top := tmp_path / "model", "bert", Pooling(60, "max"), Dense(60, 8))
    (inner := top / "0_Transformer").mkdir()
    for path in (*top.glob("tokenizer*"), *top.glob("sentence_bert*"), top / "model.safetensors"):
        path.rename(inner / path.name)
    (top / "config.json").rename(inner / "config.json")
    first, *others = json.loads((top / "modules.json").read_text())
    (top / "modules.json").write_text(json.dumps([first | {"path": inner.name}, *others]))
    (top / "config.json").write_text('{"__version__": "1.2.0"}')
    with load(top) as llm:
        assert_close(llm.embed(TEXTS), SentenceTransformer(str(top)).encode(TEXTS))


def test_a_last_token_decoder_is_chunked_and_cached(tmp_path):
    theirs = save_embedder(tmp_path, "qwen3", Pooling(96, "lasttoken"), Normalize())
    prompt = "Instruct: find the passages that answer this.\nQuery: "
    with load(tmp_path, max_batch_tokens=32, num_blocks=64) as llm:
        first = llm.embed(TEXTS, prompt=prompt)
        assert llm.stats().cached_tokens >= 4 * 48
        assert np.array_equal(llm.embed(TEXTS[::-1], prompt=prompt)[::-1], first)
    assert_close(first, theirs.encode(TEXTS, prompt=prompt))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma3_text", {}),
        ("qwen3", {"is_causal": False}),
    ],
)
def test_decoders_that_are_read_whole(tmp_path, family, config):
    theirs = save_embedder(tmp_path, family, config=config)
    with load(tmp_path) as llm:
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))


def test_texts_may_go_through_a_chat_template(tmp_path):
    save_embedder(tmp_path, "llama", Pooling(96, "lasttoken"))
    template = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %} So:"
    (tmp_path / "chat_template.jinja").write_text(template)
    use = {"method": "forward", "method_output_name": "last_hidden_state"}
    modalities = {"text": use, "message": use | {"format": "flat"}}
    edit_json(tmp_path / "sentence_bert_config.json", modality_config=modalities)
    theirs, texts = SentenceTransformer(str(tmp_path)), [*TEXTS[:3], LONG]
    with load(tmp_path, num_blocks=64) as llm:
        assert_close(
            llm.embed(texts, prompt="Be", truncate=True), theirs.encode(texts, prompt="Be")
        )


def test_prompts_dimensions_and_token_ids(bert):
    llm, theirs = bert
    assert_close(llm.embed(TEXTS, prompt_name="query"), theirs.encode(TEXTS, prompt_name="query"))
    cut = theirs.encode(TEXTS, truncate_dim=7, normalize_embeddings=True)
    assert_close(llm.embed(TEXTS, dimensions=7), cut)
    whole = llm.embed([*TEXTS, LONG], truncate=True)
    assert np.array_equal(llm.embed(llm.tokenizer([*TEXTS, LONG]).input_ids, truncate=True), whole)
    assert np.array_equal(llm.embed(TEXTS[0]), whole[0])
    assert llm.embed([]).shape == (0, 60)
    assert_close(llm.embed([""]), theirs.encode([""]))


@pytest.mark.parametrize(
    ("texts", "arguments", "message"),
    [
        (["a", LONG], {}, r"texts\.1: the prompt is too long.*truncate"),
        (["a"], {"prompt_name": "nope"}, "no 'nope'; it has .*'query'"),
        (["a"], {"prompt_name": "query", "prompt": "b"}, "not both"),
        (["a"], {"dimensions": 61}, "from 1 to the model's 60"),
        (["a"], {"dimensions": 2.5}, "dimensions: give a whole number"),
        (["a"], {"prompt": 7}, "prompt: a text is a string"),
        (["a", [5]], {}, "not both"),
        (["a", None], {}, "not NoneType"),
        (["\ud800"], {}, "surrogate"),
        ([[259]], {}, "token id 259"),
        ([[]], {}, "empty"),
        ([[5]], {"prompt": "b"}, "needs texts"),
    ],
)
def test_bad_input_is_named(bert, texts, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        bert[0].embed(texts, **arguments)


def test_a_model_says_what_it_is_for(bert, tiny_llama):
    llm = bert[0]
    for call in (
        lambda: llm.submit("Hi"),
        lambda: llm.submit([{"role": "user", "content": "Hi"}]),
        lambda: llm.generate(torch.tensor([[5, 6]])),
        lambda: llm.rerank("a", ["b"]),
    ):
        with pytest.raises(InvalidRequest, match=r"it gives embeddings, by .*LLM\.embed"):
            call()
    with load(tiny_llama, num_blocks=16) as chat, pytest.raises(InvalidRequest, match="generates"):
        chat.embed(["a"])


def test_callers_share_steps_and_no_bit_depends_on_that(bert):
    llm, texts = bert[0], [LONG[start : 3 * start + 1] for start in range(60)]
    alone = np.stack([llm.embed(text) for text in texts])
    before = llm.stats().steps
    with ThreadPoolExecutor(3) as callers:
        for vectors in callers.map(llm.embed, [texts] * 3):
            assert np.array_equal(vectors, alone)
    assert llm.stats().steps - before < len(texts)


@pytest.mark.parametrize(
    ("family", "settings"), [("modernbert", {}), ("mpnet", {"quantization": "int8"})]
)
def test_no_bit_depends_on_the_ranks(tmp_path, family, settings):
    theirs = save_embedder(tmp_path, family, Pooling(60), Dense(60, 9), Normalize())
    with load(tmp_path, **settings) as one, load(tmp_path, tensor_parallel=2, **settings) as two:
        vectors = one.embed(TEXTS)
        assert np.array_equal(two.embed(TEXTS), vectors)
    assert (vectors * theirs.encode(TEXTS)).sum(1).min() > 0.99


def test_an_encoder_takes_little_memory(bert):
    plan = bert[0]._engine.running.ranks.memory_plan
    assert plan.capacity.num_blocks * plan.capacity.block_size < 6 * plan.capacity.max_batch_tokens


def test_new_weights_reach_the_modules_too(tmp_path):
    save_embedder(tmp_path / "old", "bert", Pooling(60), Dense(60, 8))
    newer = Dense(60, 8, init_bias=torch.ones(8))
    theirs = save_embedder(tmp_path / "new", "bert", Pooling(60), newer)
    with load(tmp_path / "old") as llm:
        llm.update_weights(tmp_path / "new")
        assert_close(llm.embed(TEXTS), theirs.encode(TEXTS))


@pytest.mark.parametrize(
    ("family", "kind", "published_as"),
    [
        ("qwen3", AutoModel, "Qwen3ForCausalLM"),  # as Qwen3-Embedding is
        ("xlm-roberta", AutoModelForMaskedLM, "XLMRobertaForMaskedLM"),
    ],
)
def test_a_published_embedder_takes_what_its_trainer_has(tmp_path, family, kind, published_as):
    old, new = tmp_path / "old", tmp_path / "new"
    save_embedder(old, family)
    save_transformer(old, family, kind)
    edit_json(old / "config.json", architectures=[published_as])
    edit_json(old / "config_sentence_transformers.json", prompts={})
    theirs = SentenceTransformer(str(old))

    def train():
        for parameter in theirs.parameters():
            parameter.data += 0.05 * torch.randn_like(parameter)
        return theirs.encode(TEXTS)

    with load(old, num_blocks=64) as llm:
        expected = train()
        llm.update_weights(theirs.named_parameters())
        assert_close(llm.embed(TEXTS), expected)
        expected = train()
        theirs.save(str(new), create_model_card=False)
        llm.update_weights(new)
        assert_close(llm.embed(TEXTS), expected)
        edit_json(new / "1_Pooling" / "config.json", pooling_mode="max")
        with pytest.raises(SetupError, match=r"its pooling_mode would be .*max"):
            llm.update_weights(new)


def test_an_update_waits_for_a_whole_call(tmp_path):
    save_embedder(tmp_path / "old", "bert", Pooling(60), Dense(60, 8))
    save_embedder(tmp_path / "new", "bert", Pooling(60), Dense(60, 8, init_bias=torch.ones(8)))
    with load(tmp_path / "old") as llm, ThreadPoolExecutor(1) as trainer:
        before, engine, updates = llm.embed("a"), llm._engine, []

        def start_then_update(*arguments, **more):
            del engine.start
            handle = engine.start(*arguments, **more)
            updates.append(trainer.submit(llm.update_weights, tmp_path / "new"))
            wait_for(lambda: engine.weights.gate._is_shut or updates[0].done())
            return handle

        engine.start = start_then_update
        assert np.array_equal(llm.embed(["a"] * 3), [before] * 3)
        updates[0].result(60)
        assert not np.array_equal(llm.embed("a"), before)
