from contextlib import closing

import pytest

from tests.cluster.api.agents.scripts import TEMPLATE, Turns
from tests.cluster.api.fronts import Fronts


@pytest.fixture(scope="session")
def _scripted(tiny_llama):
    settings = {"chat_template": TEMPLATE, "served_model_name": "shoal/model"}
    with closing(Fronts(Turns(), tiny_llama, **settings)) as fronts:
        yield fronts


@pytest.fixture
def fronts(_scripted):
    """Over a model that says "Hello", until `backend.say` gives it other turns."""
    _scripted.backend.say("Hello")
    return _scripted
