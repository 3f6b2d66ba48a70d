"""Embeddings and reranking through both fronts, over real engines with tiny random models."""

import asyncio
import base64

import numpy as np
import openai
import pytest

from shoal.cluster.client import AsyncClient, Client
from shoal.engine.errors import InvalidRequest
from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import HELLO, Fronts, wait_for
from tests.pooled_models import QUERY, TEXTS, save_classifier, save_embedder

LONG = "The sea is wide. " * 12


def _served(folder):
    backend = EngineBackend(EngineSettings(model=str(folder), threads=1))
    fronts = Fronts(backend, str(folder))
    with LLM(folder, threads=1) as fronts.llm:
        yield fronts
    fronts.close()
    backend.engine.close()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    save_embedder(folder := tmp_path_factory.mktemp("embedder"), "bert", prompts={"query": "Q: "})
    yield from _served(folder)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    save_classifier(folder := tmp_path_factory.mktemp("reranker"), "bert")
    yield from _served(folder)


def embed(fronts, texts, **arguments):
    reply = fronts.openai.embeddings.create(model=fronts.model.name, input=texts, **arguments)
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data], np.float32), reply


def refusal(fronts, path, status=400, headers=None, **body):
    reply = fronts.http.post(path, json=body, headers=headers)
    assert reply.status_code == status, reply.text
    return reply.json()["error"]["message"]


def test_the_openai_client_gets_the_bits_that_python_does(embedder):
    llm, (vectors, reply) = embedder.llm, embed(embedder, TEXTS)
    token_ids = llm.tokenizer(TEXTS).input_ids
    assert np.array_equal(vectors, llm.embed(TEXTS))
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, token_ids))
    assert reply.system_fingerprint == llm.system_fingerprint
    assert np.array_equal(embed(embedder, TEXTS, encoding_format="float")[0], vectors)
    assert np.array_equal(embed(embedder, token_ids)[0], vectors)
    assert np.array_equal(embed(embedder, token_ids[0])[0], vectors[:1])
    assert np.array_equal(embed(embedder, TEXTS[0])[0], vectors[:1])
    shaped = embed(embedder, TEXTS, dimensions=5, extra_body={"prompt_name": "query"})[0]
    assert np.array_equal(shaped, llm.embed(TEXTS, dimensions=5, prompt_name="query"))
    raw = embedder.http.post("/v1/embeddings", json={"input": "x", "encoding_format": "base64"})
    assert base64.b64decode(raw.json()["data"][0]["embedding"]) == vectors[1].tobytes()
    wait_for(lambda: embedder.log[-1].get("prompt_tokens") == 3)
    assert embedder.log[-1]["route"] == "/v1/embeddings"


def test_a_long_text_is_refused_unless_it_may_be_cut(embedder):
    for text in (LONG, LONG * 2000):
        with pytest.raises(openai.BadRequestError, match="too long") as caught:
            embed(embedder, ["a", text])
        assert caught.value.code == "context_length_exceeded"
    expected = embedder.llm.embed([LONG], truncate=True)
    for how in ({"truncate": True}, {"truncate_prompt_tokens": -1}):
        assert np.array_equal(embed(embedder, [LONG * 2000], extra_body=how)[0], expected)
    how = {"truncate_prompt_tokens": 8, "truncation_side": "left"}
    assert np.array_equal(embed(embedder, LONG, extra_body=how)[0], embedder.llm.embed(["wide. "]))


def test_one_call_may_hold_2048_texts(embedder):
    texts = [str(number) for number in range(2049)]
    assert np.array_equal(embed(embedder, texts[:-1])[0][::97], embedder.llm.embed(texts[:-1:97]))
    assert "limits.max_sequences" in refusal(embedder, "/v1/embeddings", input=texts)
    wait_for(lambda: embedder.backend.at_rest)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": []}, "input.0: it is empty"),
        ({"input": [1.5]}, "input: "),
        ({"input": [[10**12]]}, "outside the vocabulary"),
        ({"input": "a", "dimensions": 0}, "dimensions"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "truncate_prompt_tokens": 1}, "special"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"input": "a", "priority": 2**70}, "priority"),
        ({"input": ["a"] * 2000, "prompt": "b" * 9000}, "limits.max_body_size"),
    ],
)
def test_a_bad_body_is_named(embedder, body, message):
    assert message in refusal(embedder, "/v1/embeddings", **body)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking(reranker, path):
    expected = [
        {"index": r.index, "relevance_score": r.relevance_score, "document": {"text": r.document}}
        for r in reranker.llm.rerank(QUERY, TEXTS)
    ]

    def results(**body):
        return reranker.http.post(path, json={"query": QUERY, "documents": TEXTS} | body).json()[
            "results"
        ]

    assert results() == results(documents=[{"text": text} for text in TEXTS]) == expected
    assert results(top_n=2) == expected[:2]
    (cut,) = results(documents=[LONG], max_tokens_per_doc=3, return_documents=False)
    assert cut == {
        "index": 0,
        "relevance_score": reranker.llm.rerank(QUERY, ["The"])[0].relevance_score,
    }
    assert "documents: it is empty" in refusal(reranker, path, query=QUERY, documents=[])


def test_the_fields_of_coheres_and_vllms_clients(reranker):
    documents = [{"id": index, "text": text, "tags": ["a"]} for index, text in enumerate(TEXTS)]
    body = {"query": QUERY, "documents": documents, "max_chunks_per_doc": None, "user": "u"}
    body |= {"rank_fields": ["text"], "instruction": "Find: ", "use_activation": True}
    assert reranker.http.post("/v1/rerank", json=body).json()["results"] == [
        {"index": r.index, "relevance_score": r.relevance_score, "document": documents[r.index]}
        for r in reranker.llm.rerank(QUERY, TEXTS, prompt="Find: ")
    ]
    for name, value in {
        "documents": [{"text": "a", "image": "b"}],
        "rank_fields": ["tags"],
        "max_chunks_per_doc": 10,
        "use_activation": False,
        "prompt": "b",
    }.items():
        assert name in refusal(reranker, "/rerank", **body | {name: value})


def test_grpc_and_its_clients(embedder, reranker):
    vectors = embedder.llm.embed([*TEXTS, LONG], truncate=True, dimensions=9, prompt_name="query")
    ranked = [(r.index, r.relevance_score) for r in reranker.llm.rerank(QUERY, TEXTS, top_n=3)]
    arguments = {"truncate": True, "dimensions": 9, "prompt_name": "query"}

    async def call_both():
        async with AsyncClient(embedder.address) as one, AsyncClient(reranker.address) as other:
            embedded = await one.embed([*TEXTS, LONG], **arguments)
            return embedded, await other.rerank(QUERY, TEXTS, top_n=3)

    with Client(embedder.address) as one, Client(reranker.address) as other:
        blocking = one.embed([*TEXTS, LONG], **arguments), other.rerank(QUERY, TEXTS, top_n=3)
        assert one.embed([[1, 5, 2]], timeout=30).usage.prompt_tokens == 3
        with pytest.raises(InvalidRequest, match=r"texts\.0: the prompt is too long"):
            one.embed(LONG)
        with pytest.raises(InvalidRequest, match="generates no text"):
            one.generate("Hi")
    for embedded, reranked in (blocking, asyncio.run(call_both())):
        assert [list(each.values) for each in embedded.embeddings] == vectors.tolist()
        assert [(each.index, each.relevance_score) for each in reranked.results] == ranked


def test_each_model_says_what_it_is_for(embedder, reranker, tiny):
    for body in ({"prompt": "Hi"}, {"messages": HELLO}):
        assert "it gives embeddings, by /v1/embeddings" in embedder.refusal(**body)
    assert "it scores documents" in refusal(reranker, "/v1/embeddings", input="a")
    assert "it gives embeddings" in refusal(embedder, "/rerank", query="a", documents=["b"])
    assert "it generates text" in refusal(tiny, "/v1/embeddings", input="a")
    assert "classifier_from_token" in refusal(tiny, "/rerank", query="a", documents=["b"])
    assert embedder.http.get("/status").json()["tasks"] == ["embed"]


def test_a_tenant_pays_for_its_texts(embedder, serve):
    tenants = {"a": {"api_key": "k", "max_running": 2, "tokens_per_minute": 60}}
    fronts = serve(embedder.backend, embedder.settings.model, tenants=tenants)
    key = {"authorization": "Bearer k"}
    refusal(fronts, "/v1/embeddings", 401, input="a")
    assert "max_running" in refusal(fronts, "/v1/embeddings", 400, key, input=["a"] * 33)
    assert fronts.http.post("/v1/embeddings", json={"input": ["a"] * 32}, headers=key).is_success
    assert "tokens_per_minute" in refusal(fronts, "/v1/embeddings", 429, key, input="a")
