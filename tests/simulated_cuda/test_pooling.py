"""Embedders and rerankers give on GPUs what they give on the CPU."""

import numpy as np
import pytest
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

from tests.pooled_models import QUERY, TEXTS, save_classifier, save_embedder
from tests.simulated_cuda.device.gpu import GPUS, Wait
from tests.simulated_cuda.engines import checks_of, serve

MODES = ("cls", "max", "weightedmean", "lasttoken")
WHOLE = {"max_batch_tokens": 200, "num_blocks": None}


@pytest.mark.parametrize(
    ("family", "config", "gpus"),
    [
        ("mpnet", {}, [0]),
        ("modernbert", {}, [0, 1]),
        ("gemma3_text", {"use_bidirectional_attention": True}, [0]),
    ],
)
def test_texts_that_are_read_whole(tmp_path, family, config, gpus):
    hidden = 96 if config else 60
    modules = Pooling(hidden, MODES, include_prompt=False), Dense(4 * hidden, 8), Normalize()
    theirs = save_embedder(tmp_path, family, *modules, config=config)
    with serve(tmp_path, gpus, **WHOLE) as llm:
        GPUS[0].log.clear()
        ours = llm.embed(TEXTS, prompt="Q: ")
        assert sum(isinstance(entry, Wait) for entry in GPUS[0].log) <= llm.stats().steps
    np.testing.assert_allclose(ours, theirs.encode(TEXTS, prompt="Q: "), atol=1e-4)


def test_a_last_token_decoder_runs_in_graphs(tmp_path):
    theirs = save_embedder(tmp_path, "qwen3", Pooling(96, "lasttoken"), Normalize())
    with serve(tmp_path) as llm:
        assert checks_of(llm) == {"CUDA graphs": None}
        np.testing.assert_allclose(llm.embed(TEXTS), theirs.encode(TEXTS), atol=1e-4)


def test_a_reranker_in_half_precision(tmp_path):
    from sentence_transformers import CrossEncoder

    save_classifier(tmp_path, "bert")
    theirs = CrossEncoder(str(tmp_path)).predict([(QUERY, text) for text in TEXTS])
    with serve(tmp_path, dtype="bfloat16", **WHOLE) as llm:
        ranked = sorted(llm.rerank(QUERY, TEXTS), key=lambda each: each.index)
    np.testing.assert_allclose([each.relevance_score for each in ranked], theirs, atol=0.03)
