"""The pretrained models that tests use. The Hub may lack the chat models, in whole or in part."""

from contextlib import suppress
from pathlib import Path

GPT2 = "distilbert/distilgpt2"
EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_MODELS = (DEFAULT_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct")
NO_CHAT_MODEL = f"the Hub and its cache have no whole copy of {' or '.join(CHAT_MODELS)}"

_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "model.safetensors",
)


def whole_snapshot(name):
    """The folder that holds every file of the model, or None."""
    from huggingface_hub import hf_hub_download

    for cached in (True, False):
        with suppress(Exception):  # the Hub's client lets its HTTP library's own errors through
            paths = [hf_hub_download(name, file, local_files_only=cached) for file in _FILES]
            if len({Path(path).parent for path in paths}) == 1:  # all of one commit
                return str(Path(paths[0]).parent)
    return None
