"""Tiny random embedders and rerankers, saved by the libraries that people save them with."""

import json

import torch
from tokenizers import processors
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from tests.models import BOS, EOS, PAD, TINY, byte_tokenizer

TEXTS = [
    "A shoal is a group of fish.",
    "x",
    "Fish swim; Birds FLY, and the sea is wide enough for all of them, in every season.",
    "naïve 魚 <pad> text",
    " spaces around ",
]
QUERY = "Who swims?"
ENCODER = {
    "vocab_size": 259,
    "hidden_size": 60,  # six heads of ten: no vector or panel is whole
    "intermediate_size": 136,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "max_position_embeddings": 200,
    "initializer_range": 0.2,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "bert": ENCODER,
    "roberta": ENCODER | {"type_vocab_size": 1, "hidden_act": "gelu_new"},
    "xlm-roberta": ENCODER | {"type_vocab_size": 1},
    "camembert": ENCODER | {"type_vocab_size": 1, "hidden_act": "relu"},
    "distilbert": ENCODER | {"hidden_dim": 136},
    "mpnet": ENCODER,
    "modernbert": ENCODER
    | {"num_hidden_layers": 4, "local_attention": 16, "cls_token_id": BOS, "sep_token_id": EOS},
    "qwen3": TINY | {"vocab_size": 270},
    "llama": TINY,
    "gemma3_text": TINY | _WINDOWS,
    "gpt_neo": TINY | {"attention_types": [[["global"], 2]]},
}


def framed_tokenizer(family):
    """Bytes between <s> and </s>. Only BERT's gives the second text of a pair a type."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>",
        pair="<s> $A </s> $B:1 </s>:1" if family == "bert" else "<s> $A </s> </s> $B </s>",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    if family == "bert":
        names = ["input_ids", "token_type_ids", "attention_mask"]
        tokenizer.model_input_names = tokenizer.init_kwargs["model_input_names"] = names
    tokenizer.model_max_length = 160
    return tokenizer


def save_transformer(folder, family, kind=AutoModel, **changes):
    """Norms and biases are random too, so that none can be left out unseen."""
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.for_model(family, **FAMILIES[family] | changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter) * (parameter.ndim == 1)
    model.save_pretrained(folder)
    framed_tokenizer(family).save_pretrained(folder)
    return model


def save_classifier(folder, family, **changes):
    save_transformer(folder, family, AutoModelForSequenceClassification, num_labels=1, **changes)


def save_embedder(folder, family, *after, config=None, **settings):
    """`after` are the modules that follow the transformer. Returns the library's model."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer

    hidden = save_transformer(folder, family, **config or {}).config.hidden_size
    modules = [Transformer(str(folder)), *(after or [Pooling(hidden), Normalize()])]
    SentenceTransformer(modules=modules, device="cpu", **settings).save(
        str(folder), create_model_card=False
    )
    return SentenceTransformer(str(folder), device="cpu")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
