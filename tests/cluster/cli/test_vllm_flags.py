"""`vllm serve`'s command lines and YAML files, up to the config that the server would get."""

import json
import os
import re
import shlex
import socket
from pathlib import Path

import pytest

from shoal.cluster.config.model import Config
from shoal.cluster.config.vllm.names import SPELLINGS, bare, flags_of
from shoal.cluster.config.vllm.table import NOTED, REFUSED, ROWS
from shoal.cluster.server.preflight import chosen_ports

YARN = {"rope_type": "yarn", "factor": 4.0}
LOOKUP = {"prompt_lookup_num_tokens": 3, "max_matching_ngram_size": 4}


@pytest.fixture
def start(shoal, monkeypatch):
    """Gives the config, or None, and what was printed. `file` is the text of the --config file."""
    for name in ("VLLM_API_KEY", "HF_TOKEN", "HF_HUB_CACHE"):
        monkeypatch.setenv(name, "")  # so that it is put back

    def start(line, file=None):
        configs = [None]
        monkeypatch.setattr("shoal.cluster.server.supervisor.run_server", configs.append)
        if file is not None:
            Path("vllm.yaml").write_text(file)
            line = f"--config vllm.yaml {line}"
        result = shoal("serve", *shlex.split(line))
        assert (result.status == 0) == (configs[-1] is not None)
        return configs[-1], result.err

    return start


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m -tp 2 -dp=3 --max-num-seqs 8", {"tensor_parallel": 2, "replicas": 3, "max_running": 8}),
        ("--tensor_parallel_size=2 --model m", {"tensor_parallel": 2}),
        ("--enforce-eager m --gpu-memory-util 0.5 -O3 -cc.mode=3", {"memory_fraction": 0.5}),
        ("m --dtype half --scheduling-policy fcfs -q awq_marlin", {"dtype": "float16"}),
        ("m --dtype bfloat16 --kv-cache-dtype bfloat16", {"dtype": "bfloat16"}),
        ("m --kv-cache-dtype fp8_e4m3", {"kv_cache_dtype": "fp8"}),
        ("m --kv-cache-dtype int8", {"kv_cache_dtype": "int8"}),
        ("m --dtype half --kv-cache-dtype float16", {"dtype": "float16"}),
        ("m -dp 8 -dpl 8 --nnodes 1 --node-rank 0 --cpu-offload-gb 0.0", {"replicas": 8}),
        ("m --tokenizer-mode deepseek_v32 --max-lora-rank 16 -q '' --download-dir ''", {}),
        ("""m --reasoning-config '{"reasoning_end_str": "</think>"}'""", {}),
        (
            "m --speculative-model [ngram] --spec-tokens 3 --ngram-prompt-lookup-max 4",
            {"generation_defaults": LOOKUP},
        ),
        (
            """m --override-generation-config '{"attn_temperature_tuning": true, "top_k": 2}'""",
            {
                "hf_overrides": {"attn_temperature_tuning": True},
                "generation_defaults": {"top_k": 2},
            },
        ),
        (
            """m --enable-lora --max-loras 4 --lora-modules a=b '{"name": "c", "path": "d"}'""",
            {"adapters": {"a": "b", "c": "d"}, "max_adapters": 4},
        ),
        ("m --language-model-only --runner pooling --convert embed", {"images": "off"}),
        ("m --limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 1", {"images": "off"}),
        ("m --limit-mm-per-prompt image=4,video=0", {"limits": {"max_images": 4}}),
        (
            """m --mm-processor-kwargs '{"max_pixels": 9, "fps": 2}' --allowed-media-domains a b""",
            {"image_processor": {"max_pixels": 9}, "image_hosts": ["a", "b"]},
        ),
        ("m --max-model-len 32k", {"max_model_len": 32_000}),
        ("m --max_model_len 32K", {"max_model_len": 32_768}),
        ("m --max-num-batched-tokens 4.1k", {"max_batch_tokens": 4100}),
        ("m --max-model-len 9 --max-model-len -1", {}),
        ("m --max-model-len auto -pp 1 --kv-cache-dtype auto --no-enable-lora", {}),
        ("m --kv-cache-memory-bytes 2G", {"kv_memory": 2**31}),
        ("m --no-enable-prefix-caching", {"prefix_caching": False}),
        ("m --disable-prefix-caching --enable-prefix-caching", {}),
        (
            "m --trust_remote_code --disable-log-requests",
            {"trust_remote_code": True, "log_requests": False},
        ),
        ("m --trust-remote-code --no-trust-remote-code", {}),
        ("m --api-key a b --api-key=c --api-key -d", {"api_key": ["a", "b", "c", "-d"]}),
        ("--api-key a m", {"api_key": ["a"]}),
        ("""m --allowed-origins '["http://a"]'""", {"cors_origins": ["http://a"]}),
        ("m --max-logprobs 5", {"limits": {"max_logprobs": 5}}),
        ("m --tokenizer org/t --tokenizer-revision v1", {"tokenizer": "org/t@v1"}),
        ("m --tokenizer-revision v1", {"tokenizer": "m@v1"}),
        ("m --revision v1 --tokenizer-revision v1 --code-revision v1", {"revision": "v1"}),
        ("m --tokenizer_mode mistral --config_format mistral --load_format mistral", {}),
        ("m --reasoning-parser-plugin own.py --reasoning-parser own", {}),
        ("m --tool-call-parser qwen3_coder --tool-format hermes", {"tool_format": "hermes"}),
        (
            f"m --rope-scaling '{json.dumps(YARN)}' --hf-overrides.a.b=1.5 --hf-overrides.c+ x,y",
            {"hf_overrides": {"rope_scaling": YARN, "a": {"b": 1.5}, "c": ["x", "y"]}},
        ),
        (
            """m --default-chat-template-kwargs '{"enable_thinking": false}'""",
            {"chat_template_kwargs": {"enable_thinking": False}},
        ),
        (
            "m --speculative-config.method ngram --spec-tokens 3 -sc.prompt_lookup_max 4",
            {"generation_defaults": LOOKUP},
        ),
        (
            """m -sc '{"model": "org/small", "num_speculative_tokens": 2}' --masked-tok 4 5""",
            {
                "assistant_models": {"draft": "org/small"},
                "generation_defaults": {
                    "assistant_model": "draft",
                    "num_assistant_tokens": 2,
                    "suppress_tokens": [4, 5],
                },
            },
        ),
        ("""m -sc '{"model": "org/big-Eagle3"}'""", {"draft_head": "org/big-Eagle3"}),
        ("m --spec-method eagle3 --spec-model org/h -sc.revision v1", {"draft_head": "org/h@v1"}),
        ("m --spec-method qwen3_next_mtp --spec-tokens 2", {"draft_head": "mtp"}),
        ("""m -sc '{"model": "org/big-medusa", "num_speculative_tokens": 2}'""", {}),
    ],
)
def test_a_command_line_means_these_settings(start, line, settings):
    config, printed = start(line)
    assert config is not None, printed
    assert config.model_dump() == Config(model="m", **settings).model_dump()


def test_a_file_means_the_same_as_its_flags(start):
    file = """\
model: m
tensor-parallel-size: 2
max_model_len: 32K
dtype: half
served-model-name: [a, b]
no-enable-prefix-caching: true
no-trust-remote-code: false
enable-lora: false
lora-modules: []
async-scheduling: yes
compilation-config: '{"pass_config": {"fuse": true}}'
hf-overrides: '{"sliding_window": 9}'
hf-overrides.Inner.size: 3
rope-scaling: {rope_type: yarn, factor: 4.0}
default-chat-template-kwargs:
  enable_thinking: off
  budget: 1_000
speculative-config:
  method: ngram
  num_speculative_tokens: 3
  prompt_lookup_max: 4
"""
    expected = Config(
        model="m",
        tensor_parallel=2,
        max_model_len=32_768,
        dtype="float16",
        served_model_name=["a", "b"],
        prefix_caching=False,
        hf_overrides={"sliding_window": 9, "Inner": {"size": 3}, "rope_scaling": YARN},
        chat_template_kwargs={"enable_thinking": False, "budget": 1000},
        generation_defaults=LOOKUP,
    )
    assert start("", file)[0].model_dump() == expected.model_dump()


def test_precedence_holds_across_spellings(start, monkeypatch):
    monkeypatch.setenv("SHOAL_MAX_RUNNING", "5")
    monkeypatch.setenv("SHOAL_REPLICAS", "5")
    file = "tensor_parallel: 4\nmax-num-seqs: 4\nkv-cache-dtype: fp8\n"
    file += "max_model_len: 64\nnum-gpu-blocks-override: 4"
    line = "m -tp 2 -dp 2 --kv-cache-dtype auto --max-model-len auto --num-blocks 2"
    config, _ = start(line, file)
    assert (config.tensor_parallel, config.replicas, config.num_blocks) == (2, 2, 2)
    assert (config.max_running, config.max_model_len) == (5, None)


def test_overrides_beat_a_generation_config_wherever_each_is_written(start):
    Path("generation_config.json").write_text('{"top_k": 7, "top_p": 0.9}')
    file = "override-generation-config: {top_p: 0.5}"
    for source, top_k in (("vllm", 0), (".", 7), ("auto", None)):
        defaults = start(f"m --generation-config {source}", file)[0].generation_defaults
        assert (defaults["top_p"], defaults.get("top_k")) == (0.5, top_k)


def test_flags_with_no_effect_are_noted_by_reason(start):
    _, printed = start("m --enforce-eager -O 2 --tool-call-parser hermes --spec-method mtp -tp 2")
    noted = [line.split(": ")[2] for line in printed.splitlines()]
    assert noted == [
        "--enforce-eager, --optimization-level",
        "--tool-call-parser",
        "--speculative-config",
    ]


def test_one_message_lists_all_that_remain(start):
    line = "m -q gguf --enforce-eager --lora-modules a=b c --frobnicate 3 -tp two --ssl-cert-reqs 2"
    config, printed = start(line, "kv-cache-dtype: fp8_e5m2\nmax-num-seq: 4")
    assert (config, printed.count("\n")) == (None, 1)
    faults = re.split(r" \[\d\] ", printed)[1:]
    for start_, reason in [
        ("vllm.yaml, line 2: unknown key", "did you mean 'max-num-seqs'"),
        ("--frobnicate:", "no such flag"),
        ("vllm.yaml, line 1: kv_cache_dtype:", "the model's dtype"),
        ("-q:", "quantized checkpoint"),
        ("--ssl-cert-reqs:", "proxy"),
        ("--lora-modules:", "NAME=PATH"),
        ("-tp:", "integer"),
    ]:
        fault = faults.pop(0)
        assert fault.startswith(start_)
        assert reason in fault
    assert not faults


@pytest.mark.parametrize(
    ("line", "file", "complaint"),
    [
        ("m --tool-call-parser hermez", None, "did you mean 'hermes'"),
        ("m --tensor-paralel-size 2", None, "did you mean --tensor-parallel-size"),
        ("m -dp 8 -dpl 4", None, "--ray-address"),
        ("m --reasoning-config.reasoning_end_str 'Time is up.</think>'", None, "adds no words"),
        ("m --max 2", None, "--max: Shoal has no such flag"),
        ("m --stall-timeout-s 2", None, "set stall_timeout_s in the --config file"),
        ("m --api-key --port 1", None, "--api-key: it needs a value"),
        ("m --api-key ''", None, "--api-key: "),
        ("m --port", None, "--port: it needs a value"),
        ("m --config.name a", None, "no dotted name"),
        ("m --model n", None, "the model is already given"),
        ("m --hf-overrides {a:1} --rope-theta 5", None, "JSON object"),
        ("m --enable-prefix-caching=maybe", None, "true or false"),
        ("m --generation-config absent", None, "auto, vllm or a folder"),
        ("m --logprobs-mode raw_logits", None, "no logits"),
        ("m --structured-outputs-config.disable_any_whitespace true", None, "change the grammar"),
        ("m --logits-processors own:Class", None, "register"),
        ("m -tp 2 --tensor-parallel 4", None, "tensor_parallel is already set by -tp"),
        ("m", "max_running: 2\nmax-num-seqs: 3", "line 2: max_running is already set by .*line 1"),
        ("m --spec-method ngram", "generation_defaults: saved.json", "already set"),
        ("m", "chat_template_kwargs: {a: 1}\ndefault-chat-template-kwargs: 3", "JSON object"),
    ],
)
def test_a_mistake_is_named(start, line, file, complaint):
    config, printed = start(line, file)
    assert config is None
    assert re.search(complaint, printed)


@pytest.mark.parametrize(
    "line",
    [
        "m --api-key a -secret",
        "m --api-key a --secretX9",
        "m --api-key=a secret",
        "m --api-kye secret",
        "m --api-kye=secret",
        "m --api-key 'top secret'",
        "m --hf-token secret --kv-cache-dtype fp8_e5m2",
    ],
)
def test_no_error_repeats_a_secret(start, line):
    config, printed = start(line)
    assert config is None
    assert "secret" not in printed


def test_a_model_after_a_key_never_becomes_a_key(start):
    config, _ = start("--api-key a org/name", "model: saved")
    assert (config.model, config.api_key) == ("org/name", ["a"])
    config, printed = start("--api-key a b", "model: saved")
    assert config is None
    assert "could be a key or the MODEL" in printed


def test_vllms_variable_guards_a_server_that_has_no_other_key(start, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    config, printed = start("m")
    assert config.api_key == ["secret"]
    assert "VLLM_API_KEY" in printed
    assert "secret" not in printed
    assert start("m --api-key own")[0].api_key == ["own"]


def test_the_hubs_flags_set_its_variables(start):
    _, printed = start("m --hf-token secret --download-dir=~/models")
    folder = str(Path.home() / "models")
    assert (os.environ["HF_TOKEN"], os.environ["HF_HUB_CACHE"]) == ("secret", folder)
    assert "secret" not in printed


def test_grpcs_default_port_gives_way_to_a_listener_and_to_a_server_that_is_starting(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        default = taken.getsockname()[1]
        config = Config.model_construct(set(), port=0, grpc_port=default)
        with chosen_ports(config) as moved:
            assert moved.grpc_port not in (0, default, moved.port)
    assert f"gRPC takes {moved.grpc_port}" in capsys.readouterr().err
    with chosen_ports(config) as first, chosen_ports(config) as second:
        assert first.grpc_port == default != second.grpc_port
    with chosen_ports(config) as restarted:
        assert restarted.grpc_port == default


@pytest.mark.parametrize(
    ("rows", "starts"), [(NOTED, True), (REFUSED, False)], ids=["noted", "refused"]
)
def test_no_flag_is_dropped_in_silence(start, rows, starts):
    for flag in (flag for row in rows for flag in flags_of(row)):
        value = '{"backend":1}' if flag.takes_json else "hf" if "parser" in flag.names[0] else "7"
        config, printed = start(f"m {flag.names[-1]} {shlex.quote(value) if flag.takes else ''}")
        assert (config is not None) == starts, flag
        assert any(name in printed for name in flag.names), flag


def test_each_spelling_has_one_row():
    flags = [flag for row in ROWS for flag in flags_of(row)]
    assert [f.names for f in flags for name in f.names if SPELLINGS[bare(name)] != (f, False)] == []
