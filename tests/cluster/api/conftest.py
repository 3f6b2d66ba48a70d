import pytest

from shoal.engine.settings import EngineSettings
from tests.cluster.api.backends import EngineBackend, ScriptedBackend
from tests.cluster.api.fronts import Fronts
from tests.hub_models import GPT2


def _serve_engine(model, **settings):
    backend = EngineBackend(EngineSettings(model=model, dtype="float32", threads=1, **settings))
    fronts = Fronts(backend, model)
    yield fronts
    fronts.close()
    backend.engine.close()


@pytest.fixture(scope="session")
def tiny(tiny_llama):
    """Both fronts over a real engine with a tiny random model."""
    plugins = {"raises": "tests.cluster.api.backends:raising_processor"}
    yield from _serve_engine(tiny_llama, num_blocks=512, logits_processors=plugins)


@pytest.fixture(scope="session")
def gpt2():
    """Both fronts over a real model that has no chat template."""
    yield from _serve_engine(GPT2, num_blocks=16, max_model_len=256)


@pytest.fixture(scope="session")
def real_chat(chat_model):
    """Both fronts over a real chat model."""
    yield from _serve_engine(chat_model, num_blocks=128, max_model_len=1024)


@pytest.fixture
def serve(tiny_llama):
    """Starts fronts with the given settings, by default over a script."""
    started = []

    def start(backend=None, model=tiny_llama, **settings):
        started.append(Fronts(backend or ScriptedBackend(), model, **settings))
        return started[-1]

    yield start
    for fronts in started:
        fronts.close()
