"""Published embedders and a reranker, by their Hub names, beside sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from shoal.engine.errors import InvalidRequest
from shoal.worker import LLM
from tests.hub_models import EMBEDDERS, RERANKER
from tests.pooled_models import TEXTS

DOCUMENTS = [*TEXTS, "", "A [SEP] in the text, and an émoji 🐟", "Herring swim in shoals. " * 90]


@pytest.mark.parametrize(("name", "length"), [*zip(EMBEDDERS, (256, 512), strict=True)])
def test_an_embedder(name, length, caplog):
    with LLM(name) as llm:
        assert not caplog.messages
        ours = llm.embed(DOCUMENTS, truncate=True)
        with pytest.raises(InvalidRequest, match=f"maximum context length is {length} tokens"):
            llm.embed(DOCUMENTS)
    np.testing.assert_allclose(ours, SentenceTransformer(name).encode(DOCUMENTS), atol=2e-6)


def test_a_reranker():
    query = "What is a shoal?"
    with LLM(RERANKER) as llm:
        ours = llm.rerank(query, DOCUMENTS, truncate=True)
    theirs = CrossEncoder(RERANKER).rank(query, DOCUMENTS)
    assert ours[0].document == "A shoal is a group of fish."
    assert [each.index for each in ours] == [each["corpus_id"] for each in theirs]
    scores = [each.relevance_score for each in ours]
    np.testing.assert_allclose(scores, [each["score"] for each in theirs], atol=5e-5)
