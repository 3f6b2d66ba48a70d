import json
import sys

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import gpu
from shoal.engine.settings import EngineSettings
from shoal.worker.doctor.limits import LeastWork

# It logs to standard output, as vLLM does, and cannot run a hybrid.
VLLM = """
import json, pathlib
SamplingParams = dict
class LLM:
    def __init__(self, model, **keywords):
        print("INFO loading")
        config = json.loads(pathlib.Path(model, "config.json").read_text())
        assert config["architectures"] == ["LlamaForCausalLM"]
    def generate(self, prompts, options, use_tqdm):
        assert all(prompt["prompt_token_ids"] for prompt in prompts) and options["ignore_eos"]
"""


def work_of(name, **settings):
    config = AutoConfig.for_model(**gpu.SHAPES[name])
    return LeastWork(config, EngineSettings(model="-", device="cuda", dtype="bfloat16", **settings))


def test_three_models_in_two_formats_run_piece_by_piece(tmp_path, capsys):
    flags = ["--smoke", "--engines", "shoal", "--results", str(tmp_path / "results.json")]
    assert not gpu.main([*flags, "--pieces", "1"])
    assert capsys.readouterr().out.count("not run yet") == 5
    assert not gpu.main(flags)
    out = capsys.readouterr().out
    assert (out.count("Timing"), out.count("tokens/s"), out.count("target 85%")) == (5, 18, 6)
    assert len(json.loads((tmp_path / "results.json").read_text())) == 6


def test_other_engines_are_compared_and_one_that_fails_stops_no_other(
    tmp_path, monkeypatch, capsys
):
    (tmp_path / "vllm.py").write_text(VLLM)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    flags = ["--smoke", "--quantization", "none", "--vllm-python", sys.executable]
    assert not gpu.main([*flags, "--models", "dense", "--attention", "sdpa"])
    out = capsys.readouterr().out
    assert (out.count("x vLLM"), out.count("x transformers")) == (3, 3)
    assert "target 1x MISSED" in out
    assert gpu.main([*flags, "--models", "hybrid", "dense", "--engines", "vllm"])
    out = capsys.readouterr().out
    assert (out.count("failed: "), out.count("tokens/s")) == (1, 3)


def test_a_step_reads_every_matrix_but_the_embedding():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**gpu.SHAPES["dense"]))
    weights = sum(m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear))
    assert work_of("dense").bytes_per_step(1, 100) == 2 * weights + 100 * 32 * 2 * 8 * 128 * 2
    rounded = work_of("dense", quantization="fp8").bytes_per_step(1, 0)
    assert rounded == pytest.approx(weights, rel=0.04)


def test_a_mixture_reads_the_experts_that_its_streams_choose():
    work, expert = work_of("mixture"), 24 * 3 * 2048 * 768 * 2
    assert work.bytes_per_step(1, 0) - work.bytes_per_step(0, 0) == 8 * expert
    assert work.bytes_per_step(1000, 0) - work.bytes_per_step(0, 0) == pytest.approx(128 * expert)


def test_a_hybrid_reads_kv_in_a_quarter_of_its_layers_and_states_in_the_rest():
    work = work_of("hybrid")
    assert work.bytes_per_step(1, 1) - work.bytes_per_step(1, 0) == 8 * 2 * 4 * 256 * 2
    states = work.bytes_per_step(1, 0) - work.bytes_per_step(0, 0)
    assert states == pytest.approx(2 * 24 * 32 * 128 * 128 * 4, rel=0.1)
