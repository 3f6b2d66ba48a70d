from contextlib import ExitStack

import pytest

from tests.cluster.rig import Rig
from tests.cluster.transfer.doubles import ToldRouter


@pytest.fixture
async def make_rig(tiny_llama, family_folder, monkeypatch):
    # A busy host must not pass for a frozen replica.
    monkeypatch.setattr("shoal.cluster.transfer.messages.SILENCE_S", 120)
    monkeypatch.setattr("shoal.cluster.transfer.messages.FETCH_LIMIT_S", 120)
    monkeypatch.setattr("shoal.cluster.gateway.fleet._QUIET_S", 600)
    monkeypatch.setattr("shoal.cluster.transfer.depot._NEW_FOR_S", 600)

    def make(family=None, **settings):
        model = str(family_folder(family)) if family else tiny_llama
        small = {"block_size": 4, "max_batch_tokens": 32, "max_model_len": 256, "num_blocks": None}
        settings = small | {"kv_memory": "16MiB", "stall_timeout_s": 600} | settings
        return Rig(cleanup, ToldRouter(), model=model, **settings)

    with ExitStack() as cleanup:
        yield make
