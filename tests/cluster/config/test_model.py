import re
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel, ValidationError

from shoal.cluster.config.model import Config
from shoal.cluster.replica import resources

PAGE = Path(__file__).parents[3] / "docs" / "configuration.md"


def rows(model=Config, prefix=""):
    """The rows that the page must have: each key with its default and its description."""
    for name, field in model.model_fields.items():
        kinds = (field.annotation, *typing.get_args(field.annotation))
        section = next((k for k in kinds if isinstance(k, type) and issubclass(k, BaseModel)), None)
        if section and name != "models":  # whose keys are the top level's own
            yield from rows(section, f"{name}.")
            continue
        default = field.default
        if field.is_required():
            default = "required"
        elif default is None or default in ([], {}):
            default = ""
        elif isinstance(default, float):
            default = f"`{default:g}`"
        else:
            default = f"`{str(default).lower()}`"
        assert field.description, name
        yield f"| `{prefix}{name}` | {default} | {field.description} |"


def test_the_page_lists_every_key_as_the_model_has_it():
    table = PAGE.read_text().partition("\n## Keys\n")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `.*$", table, re.MULTILINE)) == sorted(rows())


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
