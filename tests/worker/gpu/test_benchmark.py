import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import gpu
from shoal.engine.settings import EngineSettings


def test_the_script_runs_from_end_to_end(capsys):
    gpu.main(["--smoke", "--max-ranks", "1"])
    assert capsys.readouterr().out.count("tokens/s") == 4


def test_a_step_reads_every_matrix_but_the_embedding():
    config = AutoConfig.for_model(**gpu.LLAMA_8B)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    matrices = [m.weight.numel() for m in model.modules() if isinstance(m, torch.nn.Linear)]
    settings = EngineSettings(model="random", device="cpu", dtype="bfloat16")
    assert gpu.Bench(config, gpu.Workload(), settings).bytes_per_step(0) == 2 * sum(matrices)
