from functools import cache

import pytest

from tests.vision_models import save_vision_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    return cache(lambda name: save_vision_model(tmp_path_factory.mktemp("vision"), name))
