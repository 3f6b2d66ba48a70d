"""A key that did not arrive must stop the server, and not leave it open."""

import pytest

from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import load_config
from shoal.engine.errors import SetupError


def load(tmp_path, text, **environ):
    (path := tmp_path / "config.yaml").write_text(f"model: m\n{text}\n")
    return load_config(Config, path, environ=environ)


@pytest.mark.parametrize("name", ["api_key", "admin_key", "metrics_key"])
@pytest.mark.parametrize(
    "value",
    [
        "",
        "#s3cret",
        "''",
        "${KEY}",
        "$KEY",
        "$ApiKey",
        "${KEY:-a,b}",
        "*s3cret",
        "'{{ key }}'",
        "a,",
        "[a, ~]",
        "a-${B}",
    ],
)
def test_an_empty_key_or_a_placeholder_is_refused(tmp_path, name, value):
    with pytest.raises(SetupError, match="line 2: ") as caught:
        load(tmp_path, f"{name}: {value}")
    assert "s3cret" not in str(caught.value)


@pytest.mark.parametrize("name", ["SHOAL_API_KEY", "SHOAL_ADMIN_KEY", "SHOAL_TENANTS"])
@pytest.mark.parametrize("value", [" ", "[]", "{}"])
def test_an_empty_variable_is_refused(tmp_path, name, value):
    with pytest.raises(SetupError, match=f"{name} is set but empty"):
        load(tmp_path, "", **{name: value})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("tenants:", "tenants is set but empty"),
        ("tenants:\n  a:\n    api_key: #s3cret", "line 4: api_key is set but empty"),
        ("tenants:\n  a: {weight: 2}", "line 3: tenants.a: Field required"),
        ("tenants:\n  a: {api_key: k, wieght: 2}", "did you mean 'weight'"),
        ("tenants:\n  a: {api_key: k}\n  b: {api_key: k}", "'a' and 'b' have the same key"),
    ],
)
def test_a_tenants_mistake_is_named(tmp_path, text, complaint):
    with pytest.raises(SetupError, match=complaint):
        load(tmp_path, text)


def test_tenants_keys_are_read_as_written_from_a_file_or_a_variable(tmp_path):
    text = "tenants:\n  Team-A: {api_key: [0123, 1e5], weight: 2}\n  b: {max_running: 3}"
    tenants = load(tmp_path, text, SHOAL_TENANTS='{"b": {"api_key": "k"}}').tenants
    assert (tenants["Team-A"].api_key, tenants["Team-A"].weight) == (["0123", "1e5"], 2)
    assert (tenants["b"].api_key, tenants["b"].max_running) == (["k"], 3)
