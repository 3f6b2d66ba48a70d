"""Loading holds little beyond the rank's own slices, counting the pages of files too."""

import gc
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from shoal.engine.settings import EngineSettings
from shoal.worker.devices.cpu import Device
from shoal.worker.devices.host import return_freed_memory
from shoal.worker.loading import weights
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.ranks.rank import Rank
from shoal.worker.ranks.spec import Placement, RankSpec
from tests.worker.driver import assert_matches
from tests.worker.families import save_family
from tests.worker.formats.writers import quantize
from tests.worker.loading.edits import edit_weights
from tests.worker.threads import ThreadCollective, ThreadRanks

PROCESS = Path("/proc/self")
SPARE_BYTES = 32 << 20
# Each has a tensor of 64 MiB. A state dict has a tied table under both of its names.
SHAPES = {
    "llama": {"vocab_size": 65536, "tie_word_embeddings": True},
    "qwen3_moe": {"vocab_size": 256, "num_experts": 128, "moe_intermediate_size": 256},
}


def resident_bytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", (PROCESS / "status").read_text())[1]) << 10


@pytest.fixture(scope="module", params=SHAPES)
def folder(request, tmp_path_factory):
    sizes = {"hidden_size": 512, "intermediate_size": 256, "num_hidden_layers": 1}
    config = AutoConfig.for_model(request.param, dtype="bfloat16", **sizes, **SHAPES[request.param])
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(config).state_dict()
    config.save_pretrained(folder := tmp_path_factory.mktemp("large"))
    tensors = {name: torch.ones(x.shape, dtype=x.dtype) for name, x in empty.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.skipif(not (PROCESS / "clear_refs").exists(), reason="only Linux resets a peak")
@pytest.mark.parametrize(("ranks", "quantization"), [(1, None), (2, None), (1, "int8")])
def test_the_peak_is_near_the_ranks_own_weights(folder, ranks, quantization):
    own = {"tensor_parallel": ranks, "quantization": quantization, "device": "cpu", "threads": 1}
    settings = EngineSettings(model=str(folder), dtype="bfloat16", num_blocks=64, **own)
    spec = RankSpec(settings=settings, rank=0, placements=(Placement(),) * ranks)
    rank = Rank(spec, Checkpoint.open(settings), Device(), ThreadCollective(0, None, [0] * ranks))
    gc.collect()  # an earlier model must not go meanwhile
    return_freed_memory(from_now_on=False)
    (PROCESS / "clear_refs").write_text("5")
    before = resident_bytes("VmRSS")
    rank.load()
    planned = rank.blueprint.footprint(0).weights
    assert planned / 2 < resident_bytes("VmHWM") - before < planned + SPARE_BYTES


def test_freed_memory_is_given_back_as_tensors_are_read(folder, monkeypatch):
    """Whether the heap fragments depends on its past, so no peak would show this reliably."""
    calls = []
    monkeypatch.setattr(weights, "return_freed_memory", lambda **_: calls.append(1))
    stored = weights.weights_at_hand(folder)
    name, shape = max(stored.shapes.items(), key=lambda each: math.prod(each[1]))
    for start in range(0, shape[0], step := shape[0] // 64):
        stored.read(name, shape, range(start, start + step))
    assert len(calls) == 16


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize("kind", [None, "awq", "gptq in activation order"])
def test_tables_that_are_read_in_runs(tmp_path, monkeypatch, kernels, kind):
    monkeypatch.setenv("SHOAL_KERNELS", kernels)
    model = save_family(tmp_path, "llama", vocab_size=4160, num_hidden_layers=1)
    model = quantize(tmp_path, kind, "lm_head") if kind else model
    assert_matches(ThreadRanks(tmp_path, 2), model, lengths=[9])


def test_a_table_in_runs_keeps_its_bias(tmp_path):
    model = save_family(tmp_path, "bart", vocab_size=4160)
    assert model.final_logits_bias.any()
    assert_matches(ThreadRanks(tmp_path), model, lengths=[9], source_lengths=[5])


def test_a_tied_table_that_differs_only_in_its_last_row_stays_apart(tmp_path):
    model = save_family(tmp_path, "llama", vocab_size=2049, tie_word_embeddings=True)
    head = model.lm_head.weight.detach().clone()
    head[-1] += 1
    model.lm_head.weight = torch.nn.Parameter(head)
    edit_weights(tmp_path, lambda tensors: tensors.update({"lm_head.weight": head}))
    assert_matches(ThreadRanks(tmp_path), model, lengths=[9])
