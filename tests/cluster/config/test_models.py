"""The `models` key."""

import pytest

from shoal.cluster.config.choice import choose_entry
from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import load_config, merge_settings, validate_settings
from shoal.engine.errors import SetupError

FILE = """\
dtype: float32
memory_fraction: 0.5
api_key: secret
autoscaling: {upscale_delay_s: 1}
models:
  -   model: 007
      revision: 1234567
      replicas: 1:4
      autoscaling: {downscale_delay_s: 2}
      chat_template: |
        {{  a  }}
      adapters: {pirate: org/pirate}
  - Model: org/b
    served-model-name: b, c
    dtype: bfloat16
    speculation: off
  - org/d
"""


def written(tmp_path, text):
    (path := tmp_path / "config.yaml").write_text(text)
    return path


def test_entries_are_read_as_the_top_level_is_and_take_its_defaults(tmp_path):
    first, second, third = load_config(Config, written(tmp_path, FILE), environ={}).each_model()
    assert (first.model, first.revision, first.replicas) == ("007", "1234567", "1:4")
    assert (first.autoscaling.upscale_delay_s, first.autoscaling.downscale_delay_s) == (1, 2)
    assert (first.chat_template, first.adapters) == ("{{  a  }}\n", {"pirate": "org/pirate"})
    assert [each.engine_settings().dtype for each in (first, second)] == ["float32", "bfloat16"]
    assert (second.names, second.speculation, third.listed_as) == (["b", "c"], "off", "org/d")
    assert (third.memory_fraction, third.api_key, third.models) == (None, [], [])


def test_a_single_model_is_its_own_config():
    config = Config(model="m", api_key="k")
    assert (config.each_model(), config.listed_as) == ([config], None)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("models: [a, a]", "line 1: models: entries 1 and 2 both answer to 'a'"),
        ("models: [a, {model: b, adapters: {a: c}}]", "both answer to 'a'"),
        ("model: a\nmodels: [b]", "give `model` or `models`, not both"),
        ("served_model_name: a\nmodels: [b]", "served_model_name belongs to one model"),
        ("models:\n- a\n- dtype: float32", "line 3: models.1: it needs `model`"),
        ("models:\n- model: a\n  port: 1", "line 3: port is the whole server's"),
        ("models:\n- model: a\n  dtpye: x", "line 3: unknown key 'dtpye'; did you mean 'dtype'"),
        ("models:\n- a\n- model: b\n  dtype: x", "line 4: models.1.dtype: Input should be"),
        ("models:\n  a: {model: b}", "line 2: models is a list"),
        ("models:\n- a\n-\n", "line 3: an entry of models is empty"),
        ("models: []", "no model given"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, complaint):
    with pytest.raises(SetupError, match=complaint):
        load_config(Config, written(tmp_path, text), environ={})


def test_a_variable_may_list_them():
    environ = {"SHOAL_MODELS": '["a", {"model": "b", "port": 1}]'}
    with pytest.raises(SetupError, match="SHOAL_MODELS: port is the whole server's"):
        load_config(Config, environ=environ)


def test_a_command_for_one_model_takes_the_entry_that_it_names(tmp_path):
    def chosen(**flags):
        merged = merge_settings(Config, written(tmp_path, FILE), flags, {})
        choose_entry(merged)
        return validate_settings(Config, merged)

    assert (chosen(model="c").model, chosen(model="org/b").dtype) == ("org/b", "bfloat16")
    assert chosen(model="007", replicas=2).replicas == 2
    with pytest.raises(SetupError, match="give --model: 007, b, org/d"):
        chosen()


def test_null_in_an_entry_undoes_the_top_level_and_an_empty_value_does_not(tmp_path):
    text = """\
quantization: int8
replicas: 2
models:
  - {model: a, quantization: null, replicas: null}
  - model: b
    quantization:
"""
    path = written(tmp_path, text)
    first, second = load_config(Config, path, environ={}).each_model()
    assert (first.engine_settings().quantization, first.replicas) == (None, 2)
    assert second.quantization == "int8"
    choose_entry(merged := merge_settings(Config, path, {"model": "a"}, {}))
    assert validate_settings(Config, merged).quantization is None
