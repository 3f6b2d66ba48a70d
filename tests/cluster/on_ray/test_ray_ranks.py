from unittest.mock import MagicMock

import pytest
from ray.exceptions import ActorDiedError, GetTimeoutError

from shoal.cluster.config.model import Config
from shoal.cluster.replica import ray_ranks
from shoal.engine.errors import SetupError


@pytest.mark.parametrize(
    ("error", "complaint"),
    [
        (GetTimeoutError(), "Ray did not start rank 2 within 600 s"),
        (ActorDiedError(), "Ray could not start rank 2; .*actor died"),
    ],
)
def test_an_actor_that_does_not_start_is_named(monkeypatch, error, complaint):
    monkeypatch.setattr(ray_ranks, "ray", ray := MagicMock())
    monkeypatch.setattr(ray_ranks, "own_location", MagicMock())
    ray.get.side_effect = [MagicMock(), error]
    ranks = ray_ranks.RayRanks(Config(model="m", device="cpu", tensor_parallel=3))
    with pytest.raises(SetupError, match=complaint):
        ranks.wait_for_locations()
