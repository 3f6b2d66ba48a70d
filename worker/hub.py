"""Finds a model's files: in a folder, on the Hub, or in the Hub's cache when it is out of reach."""

import json
import re
import uuid
from collections.abc import Sequence
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from shoal.engine.errors import SetupError

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_HUB_TIMEOUT_S = 5
_COMMIT = "[0-9a-f]{40}"
_TOKENIZER_FILES = ("tokenizer*", "vocab.*", "*.model", "*.spm", "*.tiktoken")
_TEXT_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "*.spm",
    "*.tiktoken",
    "*.model",
)


def fetch(
    model: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    tokenizer: bool = True,
    remote_code: bool = False,
) -> Path:
    """Return the folder that holds the model, after downloading what it lacks.

    Processes on one host share a download through the cache's file locks. A gated model's token
    comes from `HF_TOKEN` or `hf auth login`.
    """
    folder = Path(model).expanduser()
    if not folder.is_dir():
        if _is_path(model):
            raise SetupError(f"the model {model!r} is not a folder")
        patterns = [CONFIG, *(_TEXT_FILES if tokenizer else ()), *(["*.py"] if remote_code else ())]
        pinned = re.fullmatch(f"(.+)@({_COMMIT})", revision or "")
        folder = _from_hub(model, pinned[2] if pinned else revision, patterns, weights)
        if pinned and weights:
            _remember(pinned[1], folder)
    if not (folder / CONFIG).is_file():
        raise SetupError(f"{model!r} has no {CONFIG}, so it is not a transformers checkpoint")
    if weights:
        weight_files(folder)
    return folder.absolute()


def pin(model: str, revision: str | None = None, *, just_fetched: bool = False) -> str | None:
    """`revision` as `name@commit`, for which `fetch` gives the same files however the name moves.

    It stays as it is for a folder, for a commit, and if neither the Hub nor the cache knows it.
    """
    if _is_path(model) or re.fullmatch(f"(.+@)?{_COMMIT}", revision or ""):
        return revision
    commit = None
    with suppress(Exception):  # whoever fetches the model says why that cannot be done
        if isinstance(cached := hub.try_to_load_from_cache(model, CONFIG, revision=revision), str):
            commit = Path(cached).parent.name
        if not (commit and just_fetched):
            commit = hub.model_info(model, revision=revision, timeout=_HUB_TIMEOUT_S).sha or commit
    return f"{revision or 'main'}@{commit}" if commit else revision


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES)


def weight_files(folder: Path) -> list[Path]:
    """The checkpoint's safetensors files, all of which exist."""
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if not (folder / INDEX).is_file():
        raise SetupError(
            f"{str(folder)!r} has neither {SINGLE_FILE} nor {INDEX}; Shoal reads only safetensors, "
            "which transformers' save_pretrained() writes"
        )
    files = [folder / name for name in _shard_names(folder / INDEX)]
    if missing := [file.name for file in files if not file.is_file()]:
        raise SetupError(f"{str(folder)!r} lacks {len(missing)} of its shards: {missing[0]!r}")
    return files


def _is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def _remember(name: str, snapshot: Path) -> None:
    """A download by commit leaves no name in the cache, and a start with no Hub needs one."""
    ref = snapshot.parents[1] / "refs" / name
    with suppress(OSError):  # a read-only cache
        if ".." not in name and not name.startswith("/"):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = snapshot.parents[1] / f".ref-{uuid.uuid4().hex}"
            draft.write_text(snapshot.name)
            draft.replace(ref)


def _shard_names(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise SetupError(f"{str(index)!r} is not a safetensors index: {error!r}") from None


def _from_hub(model: str, revision: str | None, patterns: Sequence[str], weights: bool) -> Path:
    try:
        return _download(model, revision, patterns, weights)
    except errors.HFValidationError:
        raise SetupError(f"the model {model!r} is neither a folder nor a Hub name") from None
    except SetupError:
        raise
    except Exception as error:  # the Hub's client lets its HTTP library's own errors through
        cached = hub.try_to_load_from_cache(model, CONFIG, revision=revision)
        if isinstance(cached, str):
            with suppress(SetupError):  # the download's own failure says more than what it left
                if not weights or weight_files(Path(cached).parent):
                    return Path(cached).parent
        raise SetupError(_explain(model, revision, error)) from None


def _download(model: str, revision: str | None, patterns: Sequence[str], weights: bool) -> Path:
    info = hub.model_info(model, revision=revision, timeout=_HUB_TIMEOUT_S)
    offered = [file.rfilename for file in info.siblings or ()]
    if CONFIG not in offered:
        raise SetupError(f"{model!r} has no {CONFIG}, so it is not a transformers checkpoint")
    if weights and SINGLE_FILE not in offered and INDEX not in offered:
        raise SetupError(f"{model!r} has no safetensors weights, the only kind that Shoal reads")

    def ensure(names: Sequence[str]) -> Path:
        config = hub.try_to_load_from_cache(model, CONFIG, revision=revision)
        if isinstance(config, str):
            folder = Path(config).parent
            if folder.name == info.sha and all((folder / name).is_file() for name in names):
                return folder
        return Path(hub.snapshot_download(model, revision=revision, allow_patterns=list(names)))

    names = [name for name in offered if any(_matches(name, pattern) for pattern in patterns)]
    if not weights:
        return ensure(names)
    if SINGLE_FILE in offered:
        return ensure([*names, SINGLE_FILE])
    # Repositories often hold a second copy of the weights, so the index decides which to take.
    return ensure(_shard_names(ensure([*names, INDEX]) / INDEX))


def _matches(name: str, pattern: str) -> bool:
    return name.count("/") == pattern.count("/") and fnmatch(name, pattern)


def _explain(model: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{model!r} is gated: accept its terms on the Hub, and set HF_TOKEN to your token"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model!r} has no revision {revision!r}"
    name = repr(model) if revision is None else f"{model!r} at revision {revision!r}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        return f"the model {name} is not a folder or in the cache, and HF_HUB_OFFLINE is set"
    if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404):
        return (
            f"the model {name} was not found, as a folder or on the Hub; check the name, "
            "or set HF_TOKEN if it is private"
        )
    cause = " ".join(str(error).split())[:200] or type(error).__name__
    return f"the model {name} is not a folder or in the cache, and the download failed: {cause}"
