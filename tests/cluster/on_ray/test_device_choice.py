import pytest
import torch

from shoal.cluster.config.model import Config
from shoal.cluster.on_ray import device_choice


@pytest.fixture
def choose(monkeypatch):
    def choose(gpus_in_ray, ranks_run_here=False, **settings):
        monkeypatch.setattr("ray.is_initialized", lambda: True)
        monkeypatch.setattr("ray.cluster_resources", lambda: {"GPU": gpus_in_ray})
        config = Config(model="m", **settings)
        return device_choice.choose_device(config, ranks_run_here=ranks_run_here)

    return choose


def test_ranks_run_on_what_ray_reserves(choose):
    assert choose(2).config.engine_settings().device == "cuda"
    assert choose(0).config.engine_settings().device == "cpu"
    assert "Ray had no GPU" in choose(0).if_node_has_gpu
    assert choose(0, rank_resources={"GPU": 0.5}).config.device == "cuda"
    assert choose(2, device="cpu") == (Config(model="m", device="cpu"), None, None)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA works here")
def test_a_gpu_that_this_machines_torch_cannot_use_is_left_alone_with_the_reason(choose):
    config, warning, _ = choose(1, ranks_run_here=True)
    assert config.device == "cpu"
    assert f"CUDA failed (torch {torch.__version__} says: " in warning
