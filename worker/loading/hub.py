"""Finds a model's files: in a folder, on the Hub, or in the Hub's cache when it is out of reach."""

import logging
import re
import uuid
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import huggingface_hub as hub
from huggingface_hub import errors

from shoal.engine.errors import SetupError
from shoal.worker.loading import files
from shoal.worker.loading.access import hub_access
from shoal.worker.loading.first_layout import in_todays_layout

logger = logging.getLogger("shoal")

_HUB_TIMEOUT_S = 5
_PINNED = re.compile("(?:(.+)@)?([0-9a-f]{40})")
_OTHER_FORMATS = ["*.gguf", "*.onnx*", "*.h5", "*.msgpack", "*.pt", "*.pth"]


def fetch(
    model: str,
    revision: str | None = None,
    *,
    weights: bool = True,
    tokenizer: bool = True,
    remote_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
    vet: Callable[[Path], object] = lambda folder: None,
) -> Path:
    """Return the folder that holds the model, after downloading what it lacks.

    `vet` sees all but the weights before those are downloaded, and may raise `SetupError`.
    Processes on one host share a download through the cache's file locks. A gated model's token
    comes from `HF_TOKEN` or `hf auth login`.
    """
    folder, overrides = Path(model).expanduser(), overrides or {}
    if not folder.is_dir():
        if is_path(model):
            raise SetupError(f"the model {model!r} is not a folder")
        folder = _Download(model, revision, weights, tokenizer, remote_code, overrides, vet).run()
    folder = in_todays_layout(folder)
    files.check_names(model, files.names_in(folder))
    files.check_class(model, folder, overrides)
    if weights:
        files.weight_files(folder)
    return folder.absolute()


def fetch_tokenizer(source: str, remote_code: bool) -> Path:
    """Return the folder that holds a tokenizer, which need not be a model's."""
    name, revision = split_revision(source)
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if is_path(name):
            raise SetupError(f"the tokenizer {name!r} is not a folder")
        folder = _TokenizerDownload(name, revision, False, True, remote_code).run()
    if not files.has_tokenizer(files.names_in(folder)):
        raise SetupError(
            f"the tokenizer {name!r} has no {files.TOKENIZER_JSON} or other vocabulary"
        )
    return folder.absolute()


def fetch_subfolder(model: str, revision: str | None, subfolder: str) -> Path:
    """Return the folder of a checkpoint that is one of several in a folder or a repository."""
    folder = Path(model).expanduser()
    if not is_path(model):
        try:
            snapshot = hub.snapshot_download(
                model,
                revision=revision,
                allow_patterns=f"{Path(subfolder).as_posix()}/*",
                ignore_patterns=_OTHER_FORMATS,
                **vars(hub_access()),
            )
        except Exception as error:
            raise SetupError(_explain("model", model, revision, error)) from None
        folder = Path(snapshot)
    if not (folder / subfolder).is_dir():
        raise SetupError(f"subfolder: {model!r} has no folder {subfolder!r}")
    return (folder / subfolder).absolute()


def fetch_files(name: str, revision: str | None, wanted: Collection[str], kind: str) -> Path:
    """The snapshot of a repository, with those of these files that it has."""
    with suppress(errors.HFValidationError):
        is_commit = _PINNED.fullmatch(revision or "")
        cached = _cached_snapshot(name, commit_or_name(revision), wanted) if is_commit else None
        if cached and not _missing(cached, wanted):
            return cached
    try:
        return Path(
            hub.snapshot_download(
                name,
                revision=commit_or_name(revision),
                allow_patterns=[*wanted],
                etag_timeout=_HUB_TIMEOUT_S,
                **vars(hub_access()),
            )
        )
    except errors.HFValidationError:
        raise SetupError(f"the {kind} {name[:200]!r} is neither a folder nor a Hub name") from None
    except Exception as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        reason = cause if isinstance(cause, Exception) else error
        raise SetupError(_explain(kind, name, revision, reason)) from None


def names_on_hub(model: str, revision: str | None) -> list[str]:
    return [file.rfilename for file in _model_info(model, commit_or_name(revision)).siblings or ()]


def commit_or_name(revision: str | None) -> str | None:
    """What the Hub's client takes for a revision that `pin` may have made."""
    return pinned[2] if (pinned := _PINNED.fullmatch(revision or "")) else revision


def pin(model: str, revision: str | None = None, fetched: Path | None = None) -> str | None:
    """`revision` as `name@commit`, for which `fetch` gives the same files however the name moves.

    The commit is that of `fetched`, else the Hub's, else the cache's. `revision` stays as it is
    for a folder, for a commit, and if neither the Hub nor the cache knows it.
    """
    if is_path(model) or _PINNED.fullmatch(revision or ""):
        return revision
    commit = fetched.name if fetched else None
    if commit is None:
        with suppress(Exception):  # whoever fetches the model says why that cannot be done
            if cached := _cached_snapshot(model, revision, files.TOKENIZER_MARKS):
                commit = cached.name
            commit = _model_info(model, revision).sha or commit
    return f"{revision or 'main'}@{commit}" if commit else revision


def split_revision(source: str) -> tuple[str, str | None]:
    """The two parts of `NAME@REVISION`. No Hub name has an @, though a folder's may."""
    model, _, revision = source.partition("@")
    return (source, None) if is_path(source) or not revision else (model, revision)


def is_path(model: str) -> bool:
    return model.startswith(("/", ".", "~")) or Path(model).exists()


def _model_info(model: str, revision: str | None) -> hub.ModelInfo:
    access = hub_access()
    if access.local_files_only:
        raise errors.OfflineModeIsEnabled
    return hub.model_info(model, revision=revision, timeout=_HUB_TIMEOUT_S, token=access.token)


def _cached_snapshot(model: str, revision: str | None, marks: Collection[str]) -> Path | None:
    cache = hub_access().cache_dir
    paths = (hub.try_to_load_from_cache(model, mark, cache, revision) for mark in marks)
    return next((Path(path).parent for path in paths if isinstance(path, str)), None)


@dataclass(frozen=True)
class _Download:
    KIND: ClassVar[str] = "model"
    MARKS: ClassVar[Collection[str]] = (files.CONFIG,)  # the cache has it if it has one of these

    model: str
    revision: str | None
    weights: bool
    tokenizer: bool
    remote_code: bool
    overrides: Mapping[str, Any] = field(default_factory=dict)
    vet: Callable[[Path], object] = field(default=lambda folder: None)
    _listings: dict[str | None, list[str]] = field(default_factory=dict)  # by commit

    def run(self) -> Path:
        pinned = _PINNED.fullmatch(self.revision or "")
        name, commit = pinned.groups() if pinned else (self.revision or "main", None)
        try:
            cached = self._cached(commit or name)
            if commit and cached and self._is_whole(cached):
                folder = cached  # a commit never changes, so the Hub has nothing to add
            else:
                folder = self._from_hub(commit or name)
        except errors.HFValidationError:
            raise SetupError(
                f"the {self.KIND} {self.model!r} is neither a folder nor a Hub name"
            ) from None
        except SetupError:
            raise
        except Exception as error:  # the Hub's client lets its HTTP library's own errors through
            return self._from_cache(commit or name, error)
        # A name moves only to a whole snapshot, so that a failed update leaves the last one usable.
        if name and (self.weights or self._cached(name) is None):
            _remember(name, folder)
        return folder

    def _from_hub(self, revision: str) -> Path:
        info = _model_info(self.model, revision)
        offered = [file.rfilename for file in info.siblings or ()]
        self._listings[info.sha] = offered
        self._check_names(offered)

        def ensure(names: Collection[str]) -> Path:
            folder = self._cached(info.sha)
            if folder is not None and not _missing(folder, names):
                return folder
            try:
                path = hub.snapshot_download(
                    self.model, revision=info.sha, allow_patterns=[*names], **vars(hub_access())
                )
            except errors.GatedRepoError:
                raise
            except Exception as error:  # the model exists, whatever status a file of it gave
                begun = self._cached(info.sha)
                lost = _missing(begun, sorted(names)) if begun else sorted(names)
                raise OSError(f"{', '.join(lost[:3])} did not arrive: {error}") from error
            return Path(path)

        vocabulary = files.vocabulary_names(offered) if self.tokenizer else []
        folder = ensure({*self._text_names(offered), *vocabulary})
        if not self.weights:
            return folder
        files.check_class(self.model, folder, self.overrides)
        entry = files.weights_name(self.model, folder, offered)
        # Repositories often hold a second copy of the weights, so the index decides which to take.
        if entry.endswith(".json"):
            ensure([entry])
        if _missing(folder, shards := files.shard_names(folder / entry)):
            self.vet(folder)
        return ensure([*shards, *files.module_weights_names(folder, offered)])

    def _from_cache(self, revision: str, error: Exception) -> Path:
        explain = partial(_explain, self.KIND, self.model, self.revision, error)
        if (cached := self._cached(revision)) is None:
            raise SetupError(explain()) from None
        listing = self._listing(cached)
        if listing is None:  # other programs filled the cache, so what it lacks is not known
            listing = files.names_in(cached)
            if self.tokenizer and not files.has_tokenizer(listing):
                listing.append(files.TOKENIZER_JSON)
        # Text needs no processor.
        listing = [name for name in listing if name not in files.PROCESSOR_CONFIGS]
        if missing := self._lacks(cached, listing):
            raise SetupError(explain(missing)) from None
        if not isinstance(error, errors.OfflineModeIsEnabled):
            logger.warning(
                "the Hub failed for %r, so the cache's commit %s is used", self.model, cached.name
            )
        return cached

    def _cached(self, revision: str | None) -> Path | None:
        return _cached_snapshot(self.model, revision, self.MARKS)

    def _check_names(self, names: Collection[str]) -> None:
        files.check_names(self.model, names)

    def _listing(self, snapshot: Path) -> list[str] | None:
        """The files that the snapshot's commit has on the Hub, if it or the cache has said."""
        if snapshot.name in self._listings:
            return self._listings[snapshot.name]
        with suppress(errors.CachedRepoTreeNotFoundError):
            cache = hub_access().cache_dir
            tree = hub.get_cached_repo_tree(self.model, revision=snapshot.name, cache_dir=cache)
            return [file.path for file in tree]
        return None

    def _is_whole(self, snapshot: Path) -> bool:
        listing = self._listing(snapshot)
        return listing is not None and not self._lacks(snapshot, listing)

    def _lacks(self, snapshot: Path, listing: list[str]) -> list[str]:
        self._check_names(listing)
        needed = self._text_names(listing)
        if self.weights:
            held = files.names_in(snapshot)
            # transformers may have taken another form of the weights than the first.
            entry = next((name for name in files.weights_names(snapshot) if name in held), None)
            needed += files.shard_names(snapshot / entry) if entry else ["the weights"]
            needed += files.module_weights_names(snapshot, listing)
        return _missing(snapshot, needed)

    def _text_names(self, offered: Collection[str]) -> list[str]:
        names = files.text_names(offered, self.remote_code)
        return names if self.tokenizer else files.config_names(names)


class _TokenizerDownload(_Download):
    KIND = "tokenizer"
    MARKS = files.TOKENIZER_MARKS

    def _check_names(self, names: Collection[str]) -> None:
        if not files.has_tokenizer(names):
            raise SetupError(f"the tokenizer {self.model!r} has no vocabulary on the Hub")


def _explain(
    kind: str, model: str, revision: str | None, error: Exception, missing: Collection[str] = ()
) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{model!r} is gated: accept its terms on the Hub, and set HF_TOKEN to your token"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model!r} has no revision {revision!r}"
    name = repr(model) if revision is None else f"{model!r} at revision {revision!r}"
    absent = f"the {kind} {name} is not a folder or in the cache"
    if missing:
        absent = f"the cache's copy of {name} lacks {', '.join(list(missing)[:3])}"
    if isinstance(error, errors.OfflineModeIsEnabled):
        switch = "local_files_only" if hub_access().local_files_only else "HF_HUB_OFFLINE"
        return f"{absent}, and {switch} is set"
    status = isinstance(error, errors.HfHubHTTPError) and error.response.status_code
    if status in (401, 403, 404) and not missing:
        return (
            f"the {kind} {name} was not found, as a folder or on the Hub; check the name, "
            "or set HF_TOKEN if it is private"
        )
    cause = " ".join(str(error).split())[:200] or type(error).__name__
    return f"{absent}, and the download failed: {cause}"


def _missing(folder: Path, names: Collection[str]) -> list[str]:
    return [name for name in names if not (folder / name).is_file()]


def _remember(name: str, snapshot: Path) -> None:
    """A download by commit leaves no name in the cache, and a start with no Hub needs one."""
    ref = snapshot.parents[1] / "refs" / name
    with suppress(OSError):  # a read-only cache
        if ".." not in name and not name.startswith("/"):
            ref.parent.mkdir(parents=True, exist_ok=True)
            draft = snapshot.parents[1] / f".ref-{uuid.uuid4().hex}"
            draft.write_text(snapshot.name)
            draft.replace(ref)
