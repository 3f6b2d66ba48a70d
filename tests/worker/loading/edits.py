"""Changes to a saved checkpoint."""

import json

from safetensors.torch import load_file, save_file

from shoal.engine.settings import EngineSettings
from shoal.worker.formats.int8 import Int8
from shoal.worker.loading.checkpoint import Checkpoint


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, edit):
    """`edit` changes the dict of tensors in place."""
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def open_folder(folder):
    return Checkpoint.open(EngineSettings(model=str(folder)))


def round_to_int8(folder, unless):
    """Round every matrix as loading does, but for those whose names end in this way."""

    def round_matrices(tensors):
        for name, x in tensors.items():
            if x.dim() > 1 and not name.endswith(unless):
                x.copy_(Int8(x.dtype).encode(x.flatten(0, -2)).decode(x.dtype).view_as(x))

    edit_weights(folder, round_matrices)
