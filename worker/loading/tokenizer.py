"""Loads a checkpoint's tokenizer, and proves that it keeps text.

Where a vocabulary file is missing, transformers builds an empty tokenizer and raises nothing.
"""

import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.engine.errors import SetupError
from shoal.worker.loading import files
from shoal.worker.loading.config import explained
from shoal.worker.vision.families import IMAGE_FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

_SENTENCE = "the quick brown fox jumps over the lazy dog"
_SAMPLED_TOKENS = 200
_ENOUGH_WORDS = 20


def load_tokenizer(
    model: str, folder: Path, config: "PreTrainedConfig", trust_remote_code: bool
) -> "PreTrainedTokenizerBase | None":
    """None if the checkpoint has no part of one, and so takes only token ids."""
    names = files.names_in(folder)
    if not files.has_tokenizer(names):
        return None
    from transformers import AutoTokenizer  # slow to import, and followers never need it

    named = copy.copy(config)
    named.name_or_path = model  # transformers corrects some tokenizers by their name on the Hub
    is_tekken = files.TEKKEN in files.text_names(names, trust_remote_code)
    if files.TOKENIZER_JSON not in names and _kept_added_tokens_elsewhere(folder):
        raise SetupError(
            f"the tokenizer of {model!r} is incomplete: it was saved with a "
            f"{files.TOKENIZER_JSON}, which is missing"
        )
    with files.as_utf8(folder) as readable, explained("the tokenizer"):
        tokenizer: Any
        if is_tekken:
            tokenizer = _load_tekken(readable)
        else:
            tokenizer = AutoTokenizer.from_pretrained(
                readable, config=named, trust_remote_code=trust_remote_code, mistral_format=False
            )
        fault = _fault_of(tokenizer)
    if fault:
        absent = "" if files.TOKENIZER_JSON in names else f"; it has no {files.TOKENIZER_JSON}"
        raise SetupError(f"the tokenizer of {model!r} is incomplete: {fault}{absent}")
    # Such a model's tokenizer may still have the template of the text model that it was made from.
    if config.model_type in IMAGE_FAMILIES or not tokenizer.chat_template:
        tokenizer.chat_template = _processor_template(folder, names) or tokenizer.chat_template
    return tokenizer  # type: ignore[no-any-return]


def _processor_template(folder: Path, names: list[str]) -> Any:
    """From the files that only transformers' processors read, in their order."""
    for name in (files.PROCESSOR_CONFIGS[0], files.CHAT_TEMPLATE_JSON):
        if name in names and (template := files.read_json(folder / name).get("chat_template")):
            return template
    return None


def _kept_added_tokens_elsewhere(folder: Path) -> bool:
    """transformers 5 writes them to tokenizer.json alone. An older vocabulary file lacks them."""
    path = folder / "tokenizer_config.json"
    saved = files.read_json(path) if path.is_file() else {}
    return saved.get("backend") == "tokenizers" and not saved.get("added_tokens_decoder")


def _load_tekken(folder: Path) -> Any:
    """The file does not say which tokens begin and end a text. Mistral's are always these."""
    from transformers import TokenizersBackend

    return TokenizersBackend.from_pretrained(
        folder,
        vocab_file=str(folder / files.TEKKEN),
        bos_token="<s>",
        eos_token="</s>",
        unk_token="<unk>",
        add_bos_token=True,
    )


def _fault_of(tokenizer: Any) -> str | None:
    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def decode(token_ids: list[int]) -> str:
        return str(tokenizer.decode(token_ids, clean_up_tokenization_spaces=False))

    vocabulary = tokenizer.get_vocab()
    ordinary = sorted({*vocabulary.values()} - {*tokenizer.added_tokens_decoder})
    sample = [decode([i]) for i in ordinary[:: len(ordinary) // _SAMPLED_TOKENS + 1]]
    words = [word for word in map(str.strip, sample) if word.isalnum()]
    # A vocabulary of chess moves or amino acids is tried on a word of its own.
    text = _SENTENCE if set(_SENTENCE) - {" "} <= vocabulary.keys() or not words else words[0]
    if (returned := decode(encode(text))).casefold().split() != text.casefold().split():
        return f"{text!r} comes back as {returned[:80]!r}"
    long_words = [word for word in words if len(word) > 2 and word.isascii()]
    if len(long_words) >= _ENOUGH_WORDS and all(len(encode(w)) >= len(w) for w in long_words):
        return "it spells every word letter by letter, so its merges are missing"
    return None
