import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from shoal.engine.settings import EngineSettings
from shoal.worker import LLM
from shoal.worker.loading import fingerprint
from shoal.worker.loading.fingerprint import FilesChanged, Fingerprint
from shoal.worker.ranks.group import RankGroup
from tests.worker.loading.edits import edit_config, edit_weights, open_folder


def of(folder, **settings):
    with LLM(folder, **{"threads": 1, "num_blocks": 16} | settings) as llm:
        return Fingerprint.parse(llm.system_fingerprint)


def differences(ours, theirs):
    return [name for name in Fingerprint._fields if getattr(ours, name) != getattr(theirs, name)]


def nudge(tensors):
    tensors["model.layers.1.mlp.up_proj.weight"][70, 40] += 1e-3


def test_each_part_follows_its_own_cause(folder, tiny_llama):
    first = of(tiny_llama)
    (folder / "README.md").write_text("Notes change no answer.")
    assert of(folder, threads=2, num_blocks=32) == first
    for settings in ({"dtype": "bfloat16"}, {"quantization": "int8"}, {"kv_cache_dtype": "fp8"}):
        assert differences(of(folder, **settings), first) == ["numerics"]
    edit_weights(folder, nudge)
    assert differences(second := of(folder), first) == ["weights"]
    edit_config(folder, rms_norm_eps=1e-3)
    assert differences(third := of(folder), second) == ["text"]
    edit_config(folder, "tokenizer_config.json", eos_token="<s>")
    assert differences(of(folder), third) == ["text"]


def test_large_weights_are_sampled_in_every_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "READ_WHOLE_BYTES", 0)
    monkeypatch.setattr(fingerprint, "_WINDOWS", 8)
    path = tmp_path / "model.safetensors"
    tensors = {"small": torch.ones(3), "a": torch.ones(512, 512), "b": torch.ones(512, 512)}
    digests = set()
    for changed in (None, *tensors):
        save_file({n: x * 2 if n == changed else x for n, x in tensors.items()}, path)
        digests.add(fingerprint.weights_digest([path]))
    assert len(digests) == 4

    read, pread = [], fingerprint.os.pread
    monkeypatch.setattr("os.pread", lambda fd, size, at: read.append(size) or pread(fd, size, at))
    copy = shutil.copy(path, tmp_path / "copy.safetensors")
    assert fingerprint.weights_digest([copy]) in digests
    assert 0 < sum(read) < path.stat().st_size / 50
    assert load_file(copy).keys() == tensors.keys()


def test_files_that_change_during_a_load_are_refused(folder):
    checkpoint = open_folder(folder)
    edit_weights(folder, nudge)
    with pytest.raises(FilesChanged):
        RankGroup(EngineSettings(model=str(folder), threads=1, num_blocks=16), checkpoint)


def test_a_loaded_model_does_not_follow_its_files(folder):
    with LLM(folder, threads=1, num_blocks=16) as llm:
        before = llm.submit("Hello", max_new_tokens=8, logprobs=0).result().logprobs
        with (folder / "model.safetensors").open("r+b") as file:
            file.seek(4096)
            file.write(bytes(400_000))
        assert llm.submit("Hello", max_new_tokens=8, logprobs=0).result().logprobs == before
