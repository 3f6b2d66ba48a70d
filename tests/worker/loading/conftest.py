import shutil
from pathlib import Path

import pytest


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "a model's folder [1]"))
