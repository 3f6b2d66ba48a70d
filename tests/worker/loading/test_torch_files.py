"""Weights in torch's own format."""

import json
import os

import pytest
import torch

from shoal.engine.errors import SetupError
from tests.worker.driver import assert_matches
from tests.worker.families import save_family
from tests.worker.loading.edits import open_folder
from tests.worker.threads import ThreadRanks


class Trap:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("form", ["zip", "before zip", "shards"])
def test_they_give_transformers_logits(tmp_path, family, form):
    model = save_family(tmp_path, family)
    (tmp_path / "model.safetensors").unlink()
    state = model.state_dict()
    places = {name: f"part-{index % 3}.bin" for index, name in enumerate(state)}
    if form == "shards":
        (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
        for shard in set(places.values()):
            torch.save({n: x for n, x in state.items() if places[n] == shard}, tmp_path / shard)
    else:
        torch.save(
            state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "zip"
        )
    assert_matches(ThreadRanks(tmp_path, 2), model)


def test_their_code_never_runs(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": Trap(folder / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(SetupError, match="will not unpickle"):
        open_folder(folder)
    assert not (folder / "ran").exists()
