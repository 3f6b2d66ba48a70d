"""Reading tensors from safetensors files."""

import pytest
import torch
from safetensors.torch import save_file

from shoal.engine.errors import SetupError
from shoal.worker.loading import weights
from shoal.worker.loading.weights import FileWeights

DTYPES = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint8, torch.int32]


def test_a_shards_header_is_not_parsed_again_for_each_tensor(tmp_path, monkeypatch):
    tensors = {str(dtype): (9 * torch.rand(3, 5)).to(dtype) for dtype in DTYPES}
    tensors["number"] = torch.tensor(0.5)
    rare = {"empty": torch.zeros(0, 2), "mask": torch.ones(3, dtype=torch.bool)}
    save_file(tensors | rare, file := tmp_path / "model.safetensors", {"format": "pt"})
    stored = FileWeights([file])
    assert all(stored.read_codes(name).equal(tensor) for name, tensor in rare.items())
    monkeypatch.delattr(weights, "safe_open")
    for name, tensor in tensors.items():
        torch.testing.assert_close(stored.read_codes(name), tensor, rtol=0, atol=0)


def test_a_shard_that_is_cut_short_after_it_was_opened_is_named(tmp_path):
    save_file({"a": torch.ones(99)}, file := tmp_path / "model.safetensors")
    stored = FileWeights([file])
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(SetupError, match=r"model\.safetensors"):
        stored.read("a", [99])
