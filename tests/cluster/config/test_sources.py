import pytest

from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import load_config
from shoal.engine.errors import SetupError

TEXT = """\
# Café
model: org/name
replicas: 1:4
kv_memory: 8GiB
port: 8001
autoscaling:
  target_utilization: 0.5
"""
EXPECTED = Config(
    model="org/name",
    replicas="1:4",
    kv_memory=8 * 2**30,
    port=8001,
    autoscaling={"target_utilization": 0.5},
)


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(content, flags=None, **environ):
        path = tmp_path / "shoal.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(Config, path.relative_to(tmp_path), flags, environ)

    return load


@pytest.mark.parametrize(
    "content",
    [
        TEXT,
        *(TEXT.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")),
        TEXT.replace("\n", "\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace("\n", "\t\n"),
        TEXT.replace(": ", ":\t"),
        TEXT.replace(" ", "\xa0"),
        TEXT.replace("_", "-"),
        TEXT.replace("port", "Port"),
        TEXT.replace("8001", '"8001"').replace("0.5", "'0.5'"),
        TEXT.replace("0.5", "5e-1"),
        TEXT.replace("8GiB", "8 gib"),
        f"---\n{TEXT}num_blocks:\napi_key: ~\n---\n",
    ],
)
def test_a_file_is_read_as_people_save_it(load, content):
    assert load(content) == EXPECTED


def test_a_setting_keeps_its_own_type_whatever_it_looks_like(load):
    config = load("model: 1.10\nrevision: 12e4567\napi_key: [0123, no]\nprefix_caching: off")
    assert (config.model, config.revision, config.api_key) == ("1.10", "12e4567", ["0123", "no"])
    assert config.prefix_caching is False


def test_free_form_values_get_the_types_of_yaml_1_2(load):
    config = load("model: m\ngeneration_defaults: {top_p: .9, do_sample: true, stop: [no, '1']}")
    assert config.generation_defaults == {"top_p": 0.9, "do_sample": True, "stop": ["no", "1"]}


def test_a_block_of_text_is_kept_as_written(load):
    template = "user:\t{{ text }}\t\n\xa0 \n  end\n"
    indented = "".join(f"  {line}\n" for line in template.splitlines())
    assert load(f"model: m\nchat_template: |\n{indented}").chat_template == template


def test_flags_beat_variables_which_beat_the_file(load):
    flags = {"port": 0, "grpc_port": None, "served_model_name": []}
    config = load(
        TEXT + "served_model_name: kept",
        flags,
        SHOAL_PORT="2",
        SHOAL_REPLICAS="3",
        SHOAL_AUTOSCALING='{"upscale_delay_s": 1}',
        SHOAL_CHAT_TEMPLATE="{{ messages }}",
    )
    assert (config.port, config.replicas, config.served_model_name) == (0, 3, ["kept"])
    assert (config.autoscaling.upscale_delay_s, config.autoscaling.target_utilization) == (1, 0.5)
    assert config.chat_template == "{{ messages }}"


def test_variables_that_are_not_settings_are_ignored(load):
    assert EXPECTED == load(  # noqa: SIM300
        TEXT,
        SHOAL_PORT="tcp://10.0.0.1:8000",
        SHOAL_GRPC_PORT="tcp://10.0.0.1:9000",
        SHOAL_PORT_8000_TCP_PORT="8000",
        SHOAL_SERVICE_HOST="10.0.0.1",
        SHOAL_KERNELS="avx2",
        SHOAL_MODEL="",
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "tensor_paralel: 2",
            "line 2: unknown key 'tensor_paralel'; did you mean 'tensor_parallel'",
        ),
        ("upscale_delay_s: 2", "line 2: .*'upscale_delay_s' under 'autoscaling'"),
        ("autoscaling:\n  upscale_delay: 1", "line 3: .*did you mean 'upscale_delay_s'"),
        ("autoscaling:\n  target_utilization: 70", "line 3: autoscaling.target_utilization: .* 1"),
        ("num_blocks: 1\nnum-blocks: 2", "line 3: 'num_blocks' is already set on line 2"),
        ("generation_defaults:\n  seed: 1\n  seed: 2", "line 4: 'seed' is already set on line 3"),
        ("port: eighty", "line 2: port: .*integer"),
        ("kv_memory: 1,5 GB", "line 2: kv_memory: .*not a size"),
        ("autoscaling:\n\tupscale_delay_s: 1", "line 3: .*spaces, not tabs"),
        ('host: "here\nport: 1\n', "line 2: not valid YAML"),
        ("port:8000\nhost: here", "line 2: not valid YAML"),
        ("host: \x07", "line 2: .*control character"),
        ("host: “here”", "line 2: .*curly quotes"),
        ("---\nport: 1", "line 3: a second YAML document"),
        ("host: caf\udce9", "line 2: .*not UTF-8"),
        ("api_key: &loop [*loop]", "nested too deeply"),
        ("host: !!python/object/apply:os.getcwd []", "line 2: .*tag"),
    ],
)
def test_a_fault_names_its_line_and_cause(load, content, message):
    with pytest.raises(SetupError, match=f"^shoal.yaml.*{message}") as caught:
        load(f"model: m\n{content}".encode(errors="surrogateescape"))
    assert "\n" not in str(caught.value)


def test_a_fault_elsewhere_names_the_flag_or_variable(load, tmp_path):
    with pytest.raises(SetupError, match=r"^--block-size: must be a power of two"):
        load(TEXT, {"block_size": 3})
    with pytest.raises(SetupError, match=r"^SHOAL_PORT: .*integer"):
        load(TEXT, SHOAL_PORT="http")
    with pytest.raises(SetupError, match="no model given"):
        load("")
    with pytest.raises(SetupError, match=r"cannot read .*absent\.yaml: No such file"):
        load_config(Config, tmp_path / "absent.yaml")


def test_a_fault_does_not_repeat_a_secret(load):
    for text in ("api_key: top secret", 'api_key: "secret', "api_key: [secret, {}]"):
        with pytest.raises(SetupError, match="line 2") as caught:
            load(f"model: m\n{text}")
        assert "secret" not in str(caught.value)
