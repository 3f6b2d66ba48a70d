"""Small tokenizers in each of the forms that checkpoints ship them in."""

import base64
import io
import json

import sentencepiece
from tokenizers import ByteLevelBPETokenizer

from tests.models import CHAT_TEMPLATE

CORPUS = [
    "the quick brown fox jumps over the lazy dog",
    "Hello there, said the user to the assistant: how are you today?",
    "a shoal is a group of fish that swim together through warm and shallow water",
    "they turn with every wave because being many makes each one safer from hunters",
]
_PATTERN = r" ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+"
_WORDS = [b"th", b"the", b" the", b"fo", b"fox"]
_RANKED = [bytes([byte]) for byte in range(256)] + _WORDS


def remove_tokenizer(folder):
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (folder / name).unlink(missing_ok=True)


def write_sentencepiece(folder, vocab_size=400):
    """As Llama 2 has it, with no tokenizer.json."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=vocab_size,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    template = CHAT_TEMPLATE.replace("assistant: ", "assistant:")
    _write_settings(folder, "LlamaTokenizer", chat_template=template, add_bos_token=True)


def write_vocab_and_merges(folder):
    """As GPT-2 has it."""
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, 400, 1, False, special_tokens=["<unk>", "<s>", "</s>"])
    tokenizer.save_model(str(folder))
    _write_settings(folder, "GPT2Tokenizer")


def write_tiktoken(folder):
    lines = [f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(_RANKED)]
    (folder / "tokenizer.model").write_text("".join(lines))
    _write_settings(folder, "PreTrainedTokenizerFast")


def write_tekken(folder):
    """As Mistral has it, with no other file."""
    vocabulary = [
        {"rank": rank, "token_bytes": base64.b64encode(token).decode(), "token_str": None}
        for rank, token in enumerate(_RANKED)
    ]
    special = [
        {"rank": rank, "token_str": text, "is_control": True}
        for rank, text in enumerate(["<unk>", "<s>", "</s>"])
    ]
    config = {
        "pattern": _PATTERN,
        "num_vocab_tokens": len(vocabulary),
        "default_vocab_size": len(vocabulary) + len(special),
        "default_num_special_tokens": len(special),
        "version": "v7",
    }
    tekken = {"config": config, "vocab": vocabulary, "special_tokens": special}
    (folder / "tekken.json").write_text(json.dumps(tekken))


def _write_settings(folder, kind, **more):
    tokens = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": kind, **tokens, **more})
    )
