"""Runs the examples in docs/guides against one real server, which has tiny models and is traced.

That server is the RAG guide's. Other `shoal serve` lines are only parsed, in tests/test_docs.py.
"""

import re
import shlex
import subprocess
from contextlib import chdir
from pathlib import Path

import pytest
import yaml
from peft import LoraConfig, get_peft_model

from shoal.cluster import cli
from tests.cluster.api.fronts import program
from tests.cluster.collector import TRACE_ID, TRACEPARENT, attributes, collecting
from tests.cluster.servers import COMMAND, ROOT, Server, wait_for
from tests.models import save_tiny_model
from tests.pooled_models import save_classifier, save_transformer

pytestmark = pytest.mark.ray

GUIDES = sorted((ROOT / "docs" / "guides").glob("*.md"))
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NOT_RUN = re.compile(r"^(shoal serve|docker|kubectl|helm (install|upgrade)|claude) ", re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tiny_llama, tmp_path_factory):
    """Holds what the guides suppose that their reader has."""
    folder = tmp_path_factory.mktemp("guides")
    (folder / "chat").symlink_to(tiny_llama)
    save_transformer(folder / "embedder", "bert")
    save_classifier(folder / "reranker", "bert")
    config = yaml.safe_load((ROOT / "configs" / "rag.yaml").read_text())
    for entry in config["models"]:
        entry.pop("kv_memory", None)
        entry["model"] = str(folder / entry["served_model_name"])
    (folder / "configs").mkdir()
    (folder / "configs" / "rag.yaml").write_text(yaml.safe_dump(config))

    trained = save_tiny_model(folder / "step-2000", seed=1)
    get_peft_model(trained, LoraConfig(r=4)).save_pretrained(folder / "sql-lora")
    (folder / "helm").symlink_to(ROOT / "helm")
    (folder / "requests.jsonl").symlink_to(folder / "stdout")
    return folder


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(folder, collector):
    config = yaml.safe_load((folder / "configs" / "rag.yaml").read_text())
    only_at_exit = {
        "OTEL_BSP_SCHEDULE_DELAY": "3600000",
        "OTEL_TRACES_SAMPLER": "parentbased_always_off",
    }
    with Server(folder, None, collector.variables | only_at_exit, **config) as server:
        wait_for(lambda: {m.state for m in server.status().models} == {"ready"}, "every model")
        yield server


def run_shell(script):
    """A lone `shoal` command runs in this process, which has imported torch already."""
    if script.startswith("shoal ") and not re.search(r"[|>$]|\n.", script):
        assert cli.run(shlex.split(script)[1:]) == 0, script
        return
    for name in re.findall(r"^(curl|helm) ", script, re.MULTILINE):
        script = re.sub(rf"^{name} ", f"{program(name)} ", script, flags=re.MULTILINE)
    script = f'shoal() {{ {shlex.join(COMMAND)} "$@"; }}\n{script}'
    subprocess.run(["bash", "-e", "-o", "pipefail", "-c", script], check=True, timeout=300)


@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_the_guides_examples_run(guide, server, folder, monkeypatch, capfd):
    monkeypatch.setenv("SHOAL_SERVER", server.grpc_address)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    text = guide.read_text().replace("127.0.0.1:8000", f"127.0.0.1:{server.port}")
    text, names = text.replace("Qwen/Qwen3-32B", "chat"), {}
    with chdir(folder):
        for language, block in FENCE.findall(text):
            if language == "python":
                exec(block, names)
            elif language == "yaml":
                Path("values.yaml").write_text(block)
            elif language == "sh" and not NOT_RUN.search(block):
                if block.startswith("grep"):
                    wait_for(lambda: "my-test" in server.output, "the request's log line")
                run_shell(block)
    assert capfd.readouterr().out


def test_a_server_sends_its_last_spans_as_it_stops(server, collector):
    calls = {
        "/v1/completions": {"prompt": "Hello", "max_tokens": 4, "ignore_eos": True},
        "/v1/embeddings": {"input": "Hello"},
        "/v1/rerank": {"query": "Hello", "documents": ["there"]},
    }
    for path, body in calls.items():
        server.http.post(path, json=body, headers={"traceparent": TRACEPARENT}).raise_for_status()
    assert not collector.spans
    server.stop()

    wait_for(lambda: collector.spans, "the spans")
    by_name = {call.name: call for call in collector.calls}
    assert by_name.keys() == {"text_completion chat", "embeddings embedder", "rerank reranker"}
    assert {span.trace_id.hex() for span in collector.spans} == {TRACE_ID}
    *_, prefill, decode = collector.children(by_name["text_completion chat"])
    assert (prefill.name, decode.name) == ("prefill", "decode")
    assert attributes(decode)["shoal.tokens"] == 4
