"""Changes to a saved checkpoint."""

import json

from safetensors.torch import load_file, save_file

from shoal.engine.settings import EngineSettings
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
