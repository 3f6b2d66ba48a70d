"""The files of the draft head that the settings name."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.engine.settings import EngineSettings
from shoal.worker.loading import files, fingerprint, hub
from shoal.worker.loading.text_files import fetch_head
from shoal.worker.loading.weights import Weights, weights_at_hand


@dataclass(frozen=True, slots=True)
class HeadFiles:
    name: str
    folder: Path
    config: dict[str, Any]
    weights: Weights | None  # None until they are downloaded

    @classmethod
    def open(cls, settings: EngineSettings, *, weights: bool = True) -> "HeadFiles | None":
        if (folder := fetch_head(settings, weights=weights)) is None:
            return None
        name = hub.split_revision(settings.draft_head or "")[0]
        return cls(name, folder, files.read_json(folder / files.CONFIG), weights_at_hand(folder))

    def digest(self) -> str:
        weights = fingerprint.weights_digest(files.weight_files(self.folder))
        return fingerprint.digest_of(self.config, weights)

    def source(self) -> str:
        """What gives these same files to another process, wherever it was started."""
        is_folder = Path(self.name).expanduser().is_dir()
        return str(self.folder) if is_folder else f"{self.name}@{self.folder.name}"
