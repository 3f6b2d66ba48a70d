"""sentence-transformers 1 saved the transformer in a subfolder, such as `0_Transformer`."""

from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

from shoal.engine.errors import SetupError
from shoal.worker.loading import files
from shoal.worker.loading.fingerprint import digest_of


def in_todays_layout(folder: Path) -> Path:
    """The folder itself, or one of links that has the transformer's files at its top."""
    modules = files.modules_in(folder)
    if not (modules and modules[0][1]):
        return folder
    folder = folder.absolute()
    inner = folder / modules[0][1]
    sources = {path.name: path for path in (*folder.glob("*"), *inner.glob("*")) if path != inner}
    try:
        links = cached_assets_path("shoal", "layouts", digest_of(sorted(sources.values())))
        for name, source in sources.items():
            with suppress(FileExistsError):
                (links / name).symlink_to(source)
    except OSError as error:
        raise SetupError(f"cannot link the files of {str(inner)!r} in the cache: {error}") from None
    return links
