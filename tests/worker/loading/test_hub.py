"""The Hub's real client, against a small Hub on loopback."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from shoal.engine.errors import SetupError
from shoal.worker.loading.hub import fetch, pin

OLD, NEW = "a" * 40, "b" * 40
REVISIONS = {"main": NEW, "v1": OLD, NEW: NEW, OLD: OLD}
SHARDS = ["model-1.safetensors", "model-2.safetensors"]
NEEDED = {
    "config.json": "{}",
    "tokenizer.json": "tokens",
    "model.safetensors.index.json": json.dumps(
        {"weight_map": dict(zip("ab", SHARDS, strict=True))}
    ),
    **{name: name for name in SHARDS},
}
SPARE = ["consolidated.safetensors", "pytorch_model.bin", "original/tokenizer.model", "modeling.py"]
FILES = NEEDED | {name: name for name in SPARE}
SCRIPT = """
import json, sys
from shoal.engine.errors import SetupError
from shoal.worker.loading.access import HubAccess
from shoal.worker.loading.hub import fetch, fetch_subfolder, pin
def prepare(**settings):
    from shoal.engine.settings import EngineSettings
    from shoal.worker.loading.commits import with_commits
    pinned = with_commits(EngineSettings(**settings), fetch=True)
    return pinned.tokenizer or pinned.draft_head or f"{pinned.revision} {pinned.assistant_models}"
def prepare_in_haste(**settings):
    from shoal.worker.loading import vetting
    vetting._VETTING_S = 0
    return prepare(**settings)
def fetch_update(model, **settings):
    from shoal.engine.settings import EngineSettings
    from shoal.worker.loading.text_files import fetch_other
    return fetch_other(EngineSettings(model="first", **settings), model)
arguments = json.loads(sys.argv[1])
try:
    with HubAccess(**arguments.pop("access", {})).applied():
        print(globals()[arguments.pop("call", "fetch")](**arguments))
except SetupError as error:
    print(error)
assert not {"torch", "transformers"} & set(sys.modules)
"""


def digest(name):
    return hashlib.sha1(FILES[name].encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        route = r"(?:/api/models)?/org/(open|gated|words)(?:/(revision|tree|resolve)/(\w+)/?(.*))?"
        if not (match := re.fullmatch(route, self.path.partition("?")[0])):
            return self.reply(404, "", {"X-Error-Code": "RepoNotFound"})
        repo, action, revision, name = match.groups()
        if not (commit := REVISIONS.get(revision or "main")):
            return self.reply(404, "", {"X-Error-Code": "RevisionNotFound"})
        names = ["tokenizer.json"] if repo == "words" else FILES
        if action == "tree":
            files = [
                {"type": "file", "path": n, "size": len(FILES[n]), "oid": digest(n)} for n in names
            ]
            return self.reply(200, json.dumps(files))
        if action != "resolve":
            files = [{"rfilename": name} for name in names]
            return self.reply(200, json.dumps({"id": repo, "sha": commit, "siblings": files}))
        if repo == "gated" and self.headers["Authorization"] != "Bearer sesame":
            return self.reply(401, "", {"X-Error-Code": "GatedRepo"})
        if name in self.server.broken:
            return self.reply(self.server.broken[name], "")
        self.server.downloads += [name] * (self.command == "GET")
        return self.reply(200, FILES[name], {"X-Repo-Commit": commit, "ETag": digest(name)})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode() * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.downloads, server.broken = [], {}
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

    def start(model, environment=None, **arguments):
        own = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        own |= {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        own |= {"NO_PROXY": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"} | (environment or {})
        command = [sys.executable, "-c", SCRIPT, json.dumps({"model": model} | arguments)]
        return subprocess.Popen(command, env=own, stdout=subprocess.PIPE, text=True)

    server.start, server.fetch = start, lambda *args, **kwargs: finish(start(*args, **kwargs))
    yield server
    server.shutdown()
    server.server_close()


def finish(process):
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0
    return output.strip()


def test_a_caller_may_bring_a_token_and_a_cache_and_forbid_downloads(hub, tmp_path):
    access = {"token": "sesame", "cache_dir": str(tmp_path / "own")}
    offline = access | {"local_files_only": True}
    assert "local_files_only is set" in hub.fetch("org/gated", access=offline)
    folder = hub.fetch("org/gated", access=access)
    assert Path(folder).is_relative_to(tmp_path / "own")
    assert hub.fetch("org/gated", access=offline) == folder
    assert sorted(hub.downloads) == sorted(NEEDED)


def test_a_subfolder_is_fetched_alone(hub):
    call = {"call": "fetch_subfolder", "revision": "v1"}
    assert hub.fetch("org/open", subfolder="original", **call).endswith(f"{OLD}/original")
    assert hub.downloads == ["original/tokenizer.model"]
    assert "no folder 'other'" in hub.fetch("org/open", subfolder="other", **call)


def test_processes_share_one_download_of_the_needed_files_and_then_need_no_hub(hub):
    folder, same = map(finish, [hub.start("org/open"), hub.start("org/open")])
    assert folder == same
    assert sorted(hub.downloads) == sorted(NEEDED)
    assert hub.fetch("org/open", {"HF_HUB_OFFLINE": "1"}) == folder
    hub.shutdown()
    hub.server_close()
    assert hub.fetch("org/open") == folder
    Path(folder, SHARDS[0]).unlink()
    assert "the download failed" in hub.fetch("org/open")


@pytest.mark.parametrize("status", [403, 404])
def test_only_a_whole_snapshot_stands_in_for_the_hub(hub, monkeypatch, status):
    hub.broken["tokenizer.json"] = status
    assert "tokenizer.json" in hub.fetch("org/open")
    assert "lacks tokenizer.json" in hub.fetch("org/open", {"HF_HUB_OFFLINE": "1"}, revision=NEW)
    hub.broken.clear()
    whole = hub.fetch("org/open")
    monkeypatch.setitem(REVISIONS, "main", OLD)
    monkeypatch.setitem(FILES, "tokenizer.json", "other tokens")
    hub.broken["tokenizer.json"] = status
    assert hub.fetch("org/open") == whole


def test_a_cache_that_lacks_only_a_spare_vocabulary_is_whole(hub, monkeypatch):
    monkeypatch.setitem(FILES, "merges.txt", "merges")
    folder = hub.fetch("org/open")
    Path(folder, "merges.txt").unlink()
    assert hub.fetch("org/open", {"HF_HUB_OFFLINE": "1"}) == folder


def test_a_model_is_judged_before_its_weights_are_downloaded(hub, monkeypatch):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}
    monkeypatch.setitem(FILES, "config.json", json.dumps(config))
    assert "quantized with 'hqq'" in hub.fetch("org/open", call="prepare")
    assert not set(SHARDS) & set(hub.downloads)


def test_a_plan_gets_the_config_of_the_quantization_too(hub, monkeypatch):
    monkeypatch.setitem(FILES, "hf_quant_config.json", "NVFP4")
    hub.fetch("org/open", weights=False, tokenizer=False)
    assert sorted(hub.downloads) == ["config.json", "hf_quant_config.json"]


def test_assistants_are_pinned_like_the_model(hub):
    for revision in ("main", "v1"):
        hub.fetch("org/open", revision=revision)
    pinned = hub.fetch("org/open", call="prepare", assistant_models={"small": "org/open@v1"})
    assert pinned == f"main@{NEW} {{'small': 'org/open@v1@{OLD}'}}"


def test_a_draft_head_is_judged_before_its_weights_arrive_and_then_pinned(hub, tiny_llama):
    head = {"call": "prepare", "draft_head": "org/open@v1"}
    assert "not an EAGLE-3 head" in hub.fetch(tiny_llama, **head)
    assert not set(SHARDS) & set(hub.downloads)
    hub.fetch("org/open", revision="v1")
    assert hub.fetch(tiny_llama, **head) == f"org/open@v1@{OLD}"


def test_a_pinned_revision_and_a_config_alone(hub):
    folder = Path(hub.fetch("org/open", revision="v1", weights=False, tokenizer=False))
    assert (folder.name, hub.downloads) == (OLD, ["config.json"])
    assert "HF_HUB_OFFLINE" in hub.fetch("org/open", {"HF_HUB_OFFLINE": "1"}, revision="v1")


def test_a_pin_holds_while_the_branch_moves_and_leaves_the_cache_usable(hub, monkeypatch):
    pinned = hub.fetch("org/open", call="pin")
    monkeypatch.setitem(REVISIONS, "main", OLD)
    folder = hub.fetch("org/open", revision=pinned)
    assert Path(folder).name == NEW
    assert hub.fetch("org/open", {"HF_HUB_OFFLINE": "1"}) == folder
    assert hub.fetch("org/open", {"HF_HUB_OFFLINE": "1"}, call="pin") == pinned
    assert hub.fetch("org/typo", call="pin") == "None"


def test_a_folder_or_a_commit_needs_no_pin(tmp_path):
    assert pin(str(tmp_path / "only on other nodes"), None) is None
    assert pin("org/open", NEW) == NEW


def test_a_gated_model_needs_its_token(hub):
    assert "set HF_TOKEN" in hub.fetch("org/gated")
    assert Path(hub.fetch("org/gated", {"HF_TOKEN": "sesame"})).name == NEW


def test_a_wrong_name_or_revision_gives_one_line(hub):
    assert re.fullmatch("the model 'org/typo' was not found.*", hub.fetch("org/typo"))
    assert hub.fetch("org/open", revision="v2") == "'org/open' has no revision 'v2'"


def test_a_folder_says_what_it_lacks(tmp_path):
    with pytest.raises(SetupError, match="is not a folder"):
        fetch(str(tmp_path / "absent"))
    for name, message in [
        ("config.json", "has no config"),
        ("model.safetensors.index.json", "has no weights"),
        (SHARDS[0], "lacks 2 of its shards"),
        (SHARDS[1], "lacks 1 of its shards"),
    ]:
        with pytest.raises(SetupError, match=message):
            fetch(str(tmp_path))
        (tmp_path / name).write_text(FILES[name])
    assert fetch(str(tmp_path)) == tmp_path


def test_a_tokenizer_with_no_model_is_fetched_pinned_and_then_needs_no_hub(hub):
    hub.fetch("org/open")
    hub.downloads.clear()
    asked = {"call": "prepare", "tokenizer": "org/words@v1"}
    assert hub.fetch("org/open", **asked) == f"org/words@v1@{OLD}"
    assert hub.downloads == ["tokenizer.json"]
    assert hub.fetch("org/open", {"HF_HUB_OFFLINE": "1"}, **asked) == f"org/words@v1@{OLD}"
    absent = hub.fetch("org/open", call="prepare", tokenizer="org/typo")
    assert absent.startswith("the tokenizer 'org/typo' was not found")


@pytest.mark.parametrize("shard", ["../other/model.safetensors", "{other}/model.safetensors"])
def test_an_index_names_no_shard_outside_its_folder(tmp_path, shard):
    own, other = tmp_path / "own", tmp_path / "other"
    for folder in (own, other):
        folder.mkdir()
        (folder / "config.json").write_text("{}")
    (other / "model.safetensors").touch()
    index = {"weight_map": {"a": shard.format(other=other)}}
    (own / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(SetupError, match="outside its folder"):
        fetch(str(own))


def test_a_judge_that_takes_too_long_has_no_verdict(hub):
    assert hub.fetch("org/open", call="prepare_in_haste") == f"main@{NEW} {{}}"


@pytest.mark.parametrize("trust", [False, True])
def test_new_weights_come_with_their_code_only_if_that_is_trusted(hub, trust):
    folder = hub.fetch("org/open@v1", call="fetch_update", trust_remote_code=trust)
    assert (Path(folder).name, "modeling.py" in hub.downloads) == (OLD, trust)
