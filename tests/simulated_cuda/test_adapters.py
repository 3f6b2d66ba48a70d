"""Adapters on GPUs: graphs of their own, which any adapter replays, and no cost to other steps."""

from contextlib import nullcontext
from functools import partial

import pytest

from shoal.worker import LLM
from shoal.worker.kernels.triton import low_rank
from tests.simulated_cuda import engines
from tests.simulated_cuda.device.gpu import GPUS, Launch
from tests.simulated_cuda.engines import OVERLAPPED, SMALL, assert_decodes_within, budget, serve
from tests.worker.families import save_case, save_family
from tests.worker.lora import assert_like_peft, save_adapter

NARROW = {"num_hidden_layers": 1, "hidden_size": 30, "intermediate_size": 32, "head_dim": 4}


@pytest.fixture(autouse=True)
def late_compilation(monkeypatch):
    """Adapters' kernels are compiled late unless the settings name one. Trials are slow here."""
    monkeypatch.setenv("SHOAL_KERNELS", "triton")
    monkeypatch.setattr(engines, "no_compilation", nullcontext)


def save_two(root, model, **config):
    first = save_adapter(root / "a", model, seed=1, r=3, size=0.1, **config)
    return {"a": first, None: model, "b": save_adapter(root / "b", model, 2, 0.1, r=18, **config)}


def sources(root):
    return {name: str(root / name) for name in "ab"}


@pytest.mark.parametrize(
    ("case", "gpus"), [("deepseek_v3", [0, 1]), ("lfm2", [0]), ("qwen2_moe", [0])]
)
def test_steps_with_adapters_replay_graphs(tmp_path, case, gpus):
    sizes = {"num_experts": 3, "num_experts_per_tok": 2, "num_hidden_layers": 1}
    sizes |= {"moe_intermediate_size": 20, "shared_expert_intermediate_size": 24}
    folder = tmp_path / "model"
    model = save_family(folder, case, **sizes) if "moe" in case else save_case(folder, case)
    models = save_two(tmp_path, model)
    with serve(folder, gpus, adapters=sources(tmp_path), max_adapters=1) as llm:
        binaries = len(GPUS[0].binaries)
        assert_like_peft(llm, models, tolerance=2e-3)
        for name in "ab":  # each takes the other's slot, and the same graphs
            with budget(OVERLAPPED._replace(launches=OVERLAPPED.launches + 2)):
                llm.submit([5, 6, 7], adapter=name, max_new_tokens=5, ignore_eos=True).result(120)
        assert len(GPUS[0].binaries) == binaries
        assert_decodes_within(llm, OVERLAPPED)


@pytest.fixture
def narrow(tmp_path):
    model = save_case(tmp_path / "model", "mistral", **NARROW)
    models = save_two(tmp_path, model, target_modules=["k_proj", "up_proj", "lm_head"])
    prompts = [[5, 6], [7], [8]]
    return partial(
        assert_like_peft, models=models, tolerance=2e-3, prompts=prompts, max_new_tokens=3
    )


def test_graphs_of_the_real_kernels(tmp_path, narrow):
    GPUS[0].binaries.clear()
    with LLM(tmp_path / "model", **SMALL | {"max_batch_tokens": 4}) as llm:
        assert not [name for name in GPUS[0].binaries if "latents_kernel" in name]
        for name, source in sources(tmp_path).items():
            llm.load_adapter(name, source)
        start = len(GPUS[0].log)
        narrow(llm)
    assert Launch("graph") in GPUS[0].log[start:]


def test_a_kernel_that_fails_its_trial_gives_way_to_torch(tmp_path, narrow, monkeypatch, caplog):
    monkeypatch.delenv("SHOAL_KERNELS")
    monkeypatch.setattr(low_rank, "add_changes", lambda *_, **__: None)
    with serve(tmp_path / "model", adapters=sources(tmp_path)) as llm:
        narrow(llm)
        assert_decodes_within(llm, OVERLAPPED)
    assert "adapters failed its check" in caplog.text
    assert "steps with adapters run without CUDA graphs" in caplog.text
