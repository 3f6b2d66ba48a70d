"""A listed model that holds an adapter is served with it, or not at all."""

import threading

import pytest

from shoal.cluster.config.model import Config
from shoal.cluster.sharing import planning
from shoal.engine.errors import SetupError


@pytest.fixture
def listed(tiny_llama, tmp_path):
    from peft import LoraConfig

    LoraConfig(target_modules=["q_proj"], base_model_name_or_path=str(tiny_llama)).save_pretrained(
        tmp_path
    )
    (tmp_path / "adapter_model.safetensors").touch()
    return Config(models=[str(tmp_path), str(tiny_llama)]).each_model()


def test_the_adapter_is_kept_though_the_base_is_slow_to_fetch(listed, monkeypatch):
    begun, over = threading.Barrier(3), threading.Event()
    monkeypatch.setattr(planning, "wait", lambda *_: begun.wait(60))

    def slowly(config):
        begun.wait(60)
        over.wait(60)
        return config

    adapted, plain = (model.config for model in planning.prepared(listed, slowly))
    over.set()
    assert (adapted.model, list(adapted.adapters)) == (plain.model, listed[0].names)
    for config in adapted, plain:
        planning.check_adapter_is_known(config)


def test_an_adapter_that_came_too_late_says_so(listed):
    with pytest.raises(SetupError, match="holds an adapter that had not arrived"):
        planning.check_adapter_is_known(listed[0])
