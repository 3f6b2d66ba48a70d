"""`LLM.rerank` beside sentence-transformers, on tiny random checkpoints."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from transformers import AutoModelForCausalLM

from shoal.engine.errors import InvalidRequest
from shoal.worker import LLM
from tests.models import EOS, byte_tokenizer
from tests.pooled_models import QUERY, TEXTS, edit_json, save_classifier, save_transformer

LONG = "The sea is wide. " * 12
# As on the model's card.
QWEN3_PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
QWEN3_SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN3_TASK = "Given a web search query, retrieve relevant passages that answer the query"


def scores(llm, query=QUERY, documents=TEXTS, **arguments):
    ranked = llm.rerank(query, documents, **arguments)
    values = [each.relevance_score for each in ranked]
    assert values == sorted(values, reverse=True)
    assert [each.document for each in ranked] == [documents[each.index] for each in ranked]
    return [each.relevance_score for each in sorted(ranked, key=lambda each: each.index)]


def assert_as_theirs(llm, theirs, query=QUERY, documents=TEXTS, **arguments):
    expected = theirs.predict([(query, each) for each in documents], batch_size=1, **arguments)
    assert np.ptp(expected) > 1e-3
    ours = scores(llm, query, documents, truncate=True, **arguments)
    np.testing.assert_allclose(ours, expected, atol=3e-5)


def save_qwen3(folder, **changes):
    model = save_transformer(folder, "qwen3", AutoModelForCausalLM, **changes)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.add_tokens(["<think>", "</think>", "yes", "no"])
    tokenizer.chat_template = (
        "{% for m in messages if m.role == 'user' %}<|im_start|>{{ m.content }}{% endfor %}"
    )
    tokenizer.save_pretrained(folder)
    return model, tokenizer


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {}),
        ("xlm-roberta", {"sbert_ce_default_activation_function": "torch.nn.Tanh"}),
        ("mpnet", {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}}),
        ("distilbert", {}),
        ("modernbert", {}),
        ("modernbert", {"classifier_pooling": "mean", "norm_bias": True, "mlp_bias": True}),
        ("qwen3", {}),
        ("llama", {"pad_token_id": EOS}),  # it then reads the token before the last
    ],
)
def test_a_classifier_of_one_label(tmp_path, family, changes):
    save_classifier(tmp_path, family, **changes)
    with LLM(tmp_path, threads=1, num_blocks=128) as llm:
        assert_as_theirs(llm, CrossEncoder(str(tmp_path)), documents=[*TEXTS, "", LONG])


def test_a_long_pair_is_refused_or_cut_as_the_tokenizer_would(tmp_path):
    save_classifier(tmp_path, "bert")
    theirs = CrossEncoder(str(tmp_path))
    theirs.save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path, threads=1) as llm:
        for query in (LONG[:78], LONG[:79], LONG[:100], LONG):
            documents = [LONG[1:length] for length in (20, 79, 80, 101, 102, 300)]
            assert_as_theirs(llm, theirs, query, documents, prompt="Q: ")
        with pytest.raises(InvalidRequest, match=r"documents\.1: .* with the query"):
            llm.rerank(QUERY, ["a", LONG])
        assert llm.rerank(QUERY, TEXTS, top_n=2) == llm.rerank(QUERY, TEXTS)[:2]
        assert [each.index for each in llm.rerank(QUERY, ["same"] * 3)] == [0, 1, 2]
        with pytest.raises(InvalidRequest, match="it scores documents"):
            llm.embed(["a"])


def test_a_reranker_made_of_pooling_and_dense_modules(tmp_path):
    save_transformer(tmp_path, "modernbert")
    last = Dense(60, 1, activation_function=None, module_output_name="scores")
    theirs = CrossEncoder(modules=[Transformer(str(tmp_path)), Pooling(60, "cls"), last])
    theirs.save(str(tmp_path), create_model_card=False)
    with LLM(tmp_path, threads=1) as llm:
        assert_as_theirs(llm, theirs)


@pytest.mark.parametrize("is_tied", [False, True])
def test_qwen3_as_it_was_first_published(tmp_path, is_tied):
    model, tokenizer = save_qwen3(tmp_path, tie_word_embeddings=is_tied)

    def expected(task, document):
        text = f"{QWEN3_PREFIX}<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {document}"
        with torch.no_grad():
            logits = model(**tokenizer(text + QWEN3_SUFFIX, return_tensors="pt")).logits[0, -1]
        return logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1].item()

    overrides = {"classifier_from_token": ["no", "yes"]}
    if is_tied:  # as vLLM's manual has it
        overrides["architectures"] = ["Qwen3ForSequenceClassification"]
        overrides["is_original_qwen3_reranker"] = True
    with LLM(tmp_path, threads=1, num_blocks=128, hf_overrides=overrides) as llm:
        for task, arguments in ((QWEN3_TASK, {}), ("Find fish", {"prompt": "Find fish"})):
            wanted = [expected(task, text) for text in TEXTS[:3]]
            np.testing.assert_allclose(
                scores(llm, QUERY, TEXTS[:3], **arguments), wanted, atol=3e-5
            )
        counts = [llm.stats().prompt_tokens]
        for document in ("a" * 10, "<|im_end|>"):  # a control token stays ten bytes of text
            llm.rerank(QUERY, [document])
            counts.append(llm.stats().prompt_tokens)
        assert counts[1] - counts[0] == counts[2] - counts[1]


def test_qwen3_in_the_layout_of_sentence_transformers(tmp_path):
    save_qwen3(tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for m in messages if m.role in ('system', 'query', 'document') %}"
        "<{{ m.role }}>: {{ m.content }}\n{% endfor %}<|im_end|>"
        "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    )
    prompts = {"prompts": {"web": "Search the web"}, "default_prompt_name": "web"}
    CrossEncoder(str(tmp_path), max_length=120, **prompts).save(
        str(tmp_path), create_model_card=False
    )
    processing = {"chat_template": {"add_generation_prompt": True}}
    edit_json(tmp_path / "sentence_bert_config.json", processing_kwargs=processing)
    documents = [*TEXTS[:3], LONG]
    with LLM(tmp_path, threads=1, num_blocks=128) as llm:
        assert_as_theirs(llm, CrossEncoder(str(tmp_path)), documents=documents)
        one_rank = scores(llm, QUERY, documents, truncate=True)
    with LLM(tmp_path, threads=1, num_blocks=128, tensor_parallel=2) as llm:
        assert scores(llm, QUERY, documents, truncate=True) == one_rank
