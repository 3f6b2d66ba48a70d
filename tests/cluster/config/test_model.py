import pytest
from pydantic import ValidationError

from shoal.cluster.config.model import Config
from shoal.cluster.replica import resources


@pytest.mark.parametrize(
    ("written", "bounds"), [(2, (2, 2)), ("3", (3, 3)), ("0:4", (0, 4)), (" 2 : 2 ", (2, 2))]
)
def test_replicas_is_a_count_or_a_range(written, bounds):
    config = Config(model="m", replicas=written)
    assert (config.min_replicas, config.max_replicas) == bounds


@pytest.mark.parametrize("written", [0, -1, "0:0", "3:2", "1:", "1:2:3", 1.5, True, "two"])
def test_other_replicas_are_refused(written):
    with pytest.raises(ValidationError):
        Config(model="m", replicas=written)


def test_ranks_get_no_key():
    settings = Config(model="m", api_key="secret", block_size=32).engine_settings()
    assert settings.block_size == 32
    assert "secret" not in settings.model_dump_json()


def test_bundles_follow_ranks_per_node():
    config = Config(
        model="m", device="cuda", tensor_parallel=5, ranks_per_node=2, rank_resources={"CPU": 3}
    )
    pair = {"CPU": 6, "GPU": 2}
    assert resources.bundles(config) == [pair, pair, {"CPU": 3, "GPU": 1}]
    assert [resources.bundle_index(config, rank) for rank in range(5)] == [0, 0, 1, 1, 2]


def test_cpu_ranks_reserve_no_whole_cpu():
    bundles = resources.bundles(Config(model="m", tensor_parallel=8, device="cpu"))
    assert len(bundles) == 8
    assert 0 < sum(bundle["CPU"] for bundle in bundles) < 1
