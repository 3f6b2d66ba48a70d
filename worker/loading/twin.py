"""A private folder that has one checkpoint's config and tokenizer, and another's weights."""

import json
import shutil
from collections.abc import Callable
from pathlib import Path

from shoal.worker.loading import files
from shoal.worker.loading.scratch import Scratch


class Twin(Scratch):
    def __init__(self, original: Path, remote_code: bool) -> None:
        super().__init__()
        names = files.names_in(original)
        for name in {*files.text_names(names, remote_code), *files.vocabulary_names(names)}:
            shutil.copyfile(original / name, self._place(name))
        self._name_weights(None)

    def link_weights(self, folder: Path) -> None:
        self._take_weights(folder, lambda source, target: target.symlink_to(source))

    def copy_weights(self, folder: Path) -> None:
        """So that whoever wrote them may go on to overwrite or remove them."""
        self._take_weights(folder, shutil.copyfile)

    def _take_weights(self, folder: Path, take: Callable[[Path, Path], object]) -> None:
        entry = folder / files.weights_name(str(folder), folder, files.names_in(folder))
        for source in {entry, *files.weight_files(folder)}:
            take(source, self._place(str(source.relative_to(folder))))
        if entry.name not in files.WEIGHTS:
            self._name_weights(entry.name)

    def _name_weights(self, name: str | None) -> None:
        """The config came from a folder whose weights may have another name."""
        config = files.read_json(path := self.path / files.CONFIG)
        if config.get(files.NAMED_WEIGHTS) != name:
            path.write_text(json.dumps(config | {files.NAMED_WEIGHTS: name}))

    def _place(self, name: str) -> Path:
        (path := self.path / name).parent.mkdir(exist_ok=True)
        return path
