"""One real server, with two models that work and three that cannot."""

import json
import shutil

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shoal.cluster.cli import run
from shoal.engine.errors import SetupError
from tests.cluster.servers import Server, is_gone, wait_for
from tests.models import save_tiny_model

PROMPT = {"prompt": [1, 70, 71], "max_tokens": 12, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def folders(tiny_llama, tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save_tiny_model(root / "other", seed=1)
    for name in "cut", "vast":
        shutil.copytree(tiny_llama, root / name)
    (root / "cut" / "model.safetensors").write_bytes(b"cut short")
    config = json.loads((root / "vast" / "config.json").read_text())
    (root / "vast" / "config.json").write_text(json.dumps(config | {"intermediate_size": 2**31}))
    return root


@pytest.fixture(scope="module")
def server(tiny_llama, folders):
    quick = {"upscale_delay_s": 0, "downscale_delay_s": 2}
    models = [
        {"model": str(folders / "missing"), "served_model_name": "missing", "replicas": "0:1"},
        {"model": tiny_llama, "served_model_name": ["first", "alias"]},
        {"model": str(folders / "other"), "served_model_name": "sleepy", "replicas": "0:1"},
        {"model": str(folders / "cut"), "served_model_name": "cut"},
        {"model": str(folders / "vast"), "served_model_name": "vast", "replicas": "0:1"},
    ]
    with Server(folders, None, models=models, num_blocks=64, autoscaling=quick) as running:
        wait_for(lambda: "starting" not in states(running).values(), "every model to settle")
        yield running


def states(server):
    return {model.model: model.state for model in server.status().models}


def status_of(server, name):
    return next(model for model in server.status().models if model.model == name)


def complete(server, model):
    return server.http.post("/v1/completions", json=PROMPT | {"model": model})


def tokens(server, model):
    return complete(server, model).raise_for_status().json()["choices"][0]["token_ids"]


def generated(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([PROMPT["prompt"]])
    return model.generate(ids, max_new_tokens=12, do_sample=False)[0, 3:].tolist()


@pytest.mark.parametrize(
    ("name", "why"), [("missing", "missing"), ("cut", "safetensors"), ("vast", "not enough memory")]
)
def test_a_model_that_cannot_load_says_why(server, name, why):
    reply, status = complete(server, name), status_of(server, name)
    assert reply.status_code == 503
    assert (
        reply.json()["error"]["message"].partition(": ")[0] == f"the model {name!r} failed to load"
    )
    assert why in reply.json()["error"]["message"]
    assert (status.state, why in status.error) == ("failed", True)
    assert f"{name}: FAILED to load" in server.errors
    with server.client() as client, pytest.raises(SetupError, match=why):
        client.generate("a", model=name)
    assert server.healthy()


def test_a_call_with_no_model_goes_to_the_first_that_works(server, check_parity):
    check_parity(server)
    assert complete(server, None).json()["model"] == "first"


def test_an_idle_model_has_no_process_and_wakes_with_its_own_weights(server, folders, tiny_llama):
    assert tokens(server, "sleepy") == generated(folders / "other") != tokens(server, "alias")
    [replica] = status_of(server, "sleepy").replicas
    process = psutil.Process(replica.ranks[0].pid)
    wait_for(lambda: is_gone(process) and states(server)["sleepy"] == "idle", "it to sleep")
    assert len({model.router.pid for model in server.status().models} - {None}) == 1
    assert states(server)["first"] == "ready"


def test_everything_names_the_model(server):
    complete(server, "alias")
    cards = {card["id"]: card for card in server.http.get("/v1/models").json()["data"]}
    assert list(cards) == ["missing", "first", "alias", "sleepy", "cut", "vast"]
    assert [name for name in cards if "error" in cards[name]] == ["missing", "cut", "vast"]
    with server.client() as client:
        status = client.status()
    assert [model.model for model in status.models] == list(states(server))
    assert {replica.model for replica in status.replicas} >= {"first", "cut"}
    assert '"model": "first"' in server.output
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    values = {(s.name, s.labels.get("model")): s.value for f in families for s in f.samples}
    assert values["shoal_generated_tokens_total", "first"] > 0
    assert values["shoal_generated_tokens_total", "cut"] == 0
    assert (values["shoal_model_failed", "first"], values["shoal_model_failed", "cut"]) == (0, 1)
    assert values["shoal_kv_blocks", "first"] == 64


def test_the_commands_show_and_choose_models(server, capsys):
    address = ["--server", server.grpc_address]
    assert run(["status", *address]) == 0
    shown = capsys.readouterr().out
    assert "first (complete, chat): ready" in shown
    assert "vast (complete, chat): failed\nnot enough memory" in shown
    assert run(["generate", "a", "--max-tokens=1", "--json", "--model=alias", *address]) == 0
    assert json.loads(capsys.readouterr().out)["model"] == "alias"
    assert server.http.post("/replicas/nobody/drain").status_code == 404


def test_a_failed_replica_stays_and_loads_once_its_files_are_mended(server, folders, tiny_llama):
    [before] = status_of(server, "cut").replicas
    shutil.copy(f"{tiny_llama}/model.safetensors", folders / "cut")
    wait_for(lambda: states(server)["cut"] == "ready", "it to try again")
    assert tokens(server, "cut") == tokens(server, "first")
    assert [replica.id for replica in status_of(server, "cut").replicas] == [before.id]
