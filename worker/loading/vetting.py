"""Judges a model by its config and its tokenizer, before its weights are downloaded."""

import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from shoal.engine.errors import SetupError
from shoal.engine.settings import EngineSettings
from shoal.worker.loading.text_files import TextFiles, fetch_head, fetch_model

_REFUSED = 3
_VETTING_S = 600


def vet(settings: EngineSettings, folder: Path) -> None:
    """Raises `SetupError` for a model that no machine could serve with these settings."""
    from shoal.worker.loading.head_files import HeadFiles
    from shoal.worker.models import decide, draw_blueprint
    from shoal.worker.models.heads.choice import with_head

    text = TextFiles(settings, folder)
    config = text.config()
    blueprint = draw_blueprint(
        config, decide(settings.model_copy(update={"device": "cpu"}), config)
    )
    if settings.separate_head:
        with_head(blueprint, None, HeadFiles.open(settings, weights=False))
    text.tokenizer(config)


def download(settings: EngineSettings) -> TextFiles:
    """For a process that runs no model, and so should not keep torch in its memory."""
    return TextFiles(settings, fetch_model(settings, vet=partial(_vet_in_child, settings)))


def download_head(settings: EngineSettings, model_folder: Path) -> Path | None:
    """The same for the `draft_head`, which is judged beside its model."""
    return fetch_head(settings, vet=lambda _: _vet_in_child(settings, model_folder))


def _vet_in_child(settings: EngineSettings, folder: Path) -> None:
    """A child that fails in any other way has no verdict, and the replica will give one."""
    with suppress(subprocess.TimeoutExpired):
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, str(folder)],
            input=settings.model_dump_json(),
            capture_output=True,
            text=True,
            timeout=_VETTING_S,
        )
        if child.returncode == _REFUSED:
            raise SetupError(child.stdout.splitlines()[-1])


if __name__ == "__main__":
    try:
        vet(EngineSettings.model_validate_json(sys.stdin.read()), Path(sys.argv[1]))
    except SetupError as error:
        print(f"\n{' '.join(str(error).split())}")
        sys.exit(_REFUSED)
