"""Adapters on a small Hub on loopback, found with no torch."""

import json

import pytest

from tests.worker.loading import test_hub
from tests.worker.loading.test_hub import NEW, OLD, hub  # noqa: F401 (a fixture)

CALLS = """
from shoal.engine.settings import EngineSettings
from shoal.worker.adapters.sources import fetch_adapter, split_adapter
def pinned(model):
    return fetch_adapter(model)[1]
def split(**settings):
    base, source = split_adapter(EngineSettings(**settings))
    return base.model, base.revision, base.tokenizer, source
"""
CONFIG = {"peft_type": "LORA", "base_model_name_or_path": "org/base", "revision": "v2"}


@pytest.fixture
def offer(hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr(test_hub, "SCRIPT", CALLS + test_hub.SCRIPT)

    def offer(*names):
        files = {"adapter_config.json": json.dumps(CONFIG), **{name: name for name in names}}
        monkeypatch.setattr(test_hub, "FILES", files)
        return hub

    return offer


@pytest.mark.parametrize("weights", ["adapter_model.safetensors", "adapter_model.bin"])
def test_it_is_named_by_commit_and_then_needs_no_hub(offer, weights):
    server = offer(weights, "adapter_model.bin", "optimizer.pt")
    assert server.fetch("org/open@v1", call="pinned") == f"org/open@{OLD}"
    assert sorted(server.downloads) == ["adapter_config.json", weights]
    offline = {"HF_HUB_OFFLINE": "1"}
    assert server.fetch(f"org/open@{OLD}", offline, call="pinned") == f"org/open@{OLD}"


def test_one_that_is_missing(offer):
    assert "adapter 'org/other' was not found" in offer().fetch("org/other", call="pinned")


def test_a_repository_that_holds_one_names_its_base_and_brings_its_tokenizer(offer):
    server, source = offer("adapter_model.safetensors", "tokenizer.json"), f"org/open@{NEW}"
    assert server.fetch("org/open", call="split") == str(("org/base", "v2", source, source))
