"""`shoal batch`, against real fronts over a script, and in process over a tiny model."""

import asyncio
import fcntl
import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from shoal.cluster.batch import run
from shoal.engine.engine import Engine
from shoal.engine.errors import Overloaded, ShoalError, Unavailable
from shoal.engine.settings import EngineSettings
from tests.cluster.api.backends import EngineBackend, ScriptedBackend
from tests.cluster.api.fronts import HELLO, Fronts, wait_for, write_certificate

OUT = Path("out.jsonl")
ENGINE = ["--dtype=float32", "--threads=1", "--num-blocks=64"]


def request(custom_id, url="/v1/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"prompt": "Hi"}}


def write(*lines, encoding="utf-8"):
    texts = [line if isinstance(line, str) else json.dumps(line) for line in lines]
    Path("in.jsonl").write_text("\n".join(texts) + "\n", encoding=encoding)


def numbered(count):
    """Each has its number as its seed, by which the back end knows it."""
    return [request(f"r{seed}", prompt="Hi", seed=seed) for seed in range(count)]


def results():
    return [json.loads(line) for line in OUT.read_bytes().splitlines()]


def ids():
    return [result["custom_id"] for result in results()]


@pytest.fixture(scope="module")
def server(tiny_llama):
    fronts = Fronts(ScriptedBackend(), tiny_llama, api_key="key", admin_key="admin")
    yield fronts
    fronts.close()


@pytest.fixture
def batch(shoal, server, monkeypatch):
    """Runs in.jsonl on the server. `sent` has the seeds that reached it, and `before` sees each."""
    submit = server.backend.submit

    def batch(*flags, url=server.url, key="key"):
        batch.sent.clear()
        return shoal("batch", "in.jsonl", "-o", OUT, "--url", url, "--api-key", key, *flags)

    async def watched(requests, *args):
        batch.sent.append(requests[0].options.seed)
        await batch.before(requests[0].options.seed)
        return await submit(requests, *args)

    batch.sent, batch.before = [], lambda seed: asyncio.sleep(0)
    monkeypatch.setattr(server.backend, "submit", watched)
    monkeypatch.setattr(run, "_FIRST_PAUSE_S", 0.001)
    return batch


def test_results_have_openais_shape_and_the_inputs_order(batch, server):
    async def first_ends_last(seed):
        while seed == 0 and OUT.read_bytes().count(b"\n") < 2:  # noqa: ASYNC110, ASYNC240
            await asyncio.sleep(0.005)

    batch.before = first_ends_last
    chat = request("é\x1b", "/v1/chat/completions", messages=HELLO, stream=True)
    write(*numbered(1), chat, request(7, "completions/"), encoding="utf-16")
    assert batch(url=f"{server.url}/v1/") == (0, "", "shoal: 3 of 3 lines succeeded\n")
    assert ids() == ["r0", "é\x1b", 7]
    result = results()[1]
    response = result.pop("response")
    assert (result.keys(), result["error"]) == ({"id", "custom_id", "error"}, None)
    assert response["status_code"] == 200
    assert response["body"]["id"].endswith(response["request_id"])
    assert response["body"]["choices"][0]["message"]["content"] == "Hello there"
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl"]


def test_a_bad_line_fails_alone(batch, server):
    faults = {
        "not valid JSON": '{"custom_id": "cut',
        "expected an object": "[1]",
        "custom_id: each line": {"url": "/v1/completions", "body": {}},
        "line 1 already has 'r0'": request("r0"),
        "method: ": request("get") | {"method": "GET"},
        "not '/replicas/replica-0/drain'": request("drain", "/replicas/replica-0/drain"),
        "not '/v1/completions/../../metrics'": request("dots", "/v1/completions/../../metrics"),
        "body: ": request("text") | {"body": "Hi"},
        "did you mean 'temperature'": request("typo", prompt="Hi", temprature=1),
        "is not served here": request("model", prompt="Hi", model="\x1b[2J"),
    }
    write(*numbered(1), *faults.values(), request("\ud800") | {"note": 1})
    done = batch(key="admin")
    first, *failures, last = results()
    assert (first["error"], last["error"], last["custom_id"]) == (None, None, "\ud800")
    for line, (cause, failure) in enumerate(zip(faults, failures, strict=True), 2):
        assert cause in failure["error"]["message"]
        assert failure["error"]["line"] == line
    assert ids().count("r0") == 1
    assert [failure["response"]["status_code"] for failure in failures[-2:]] == [400, 404]
    assert not server.backend.drained
    assert "'note' is outside the body" in done.err
    assert "\x1b" not in done.err
    assert (done.status, done.err.splitlines()[-1]) == (
        1,
        "shoal: 2 of 12 lines succeeded, 10 failed",
    )

    before = OUT.read_bytes()
    assert (batch().status, batch.sent, OUT.read_bytes()) == (1, [], before)


def test_it_goes_on_from_any_byte(batch):
    write(request("é", prompt="Hi", seed=0), request("r1", prompt="Hi", seed=1))
    batch()
    whole = OUT.read_bytes()
    first_end = whole.index(b"\n")
    for size in [*range(0, 80, 3), whole.index(b"\xa9"), *range(first_end - 2, first_end + 4)]:
        OUT.write_bytes(whole[:size])
        assert batch().status == 0
        assert sorted(batch.sent) == ([1] if size >= first_end else [0, 1]), size
        assert ids() == ["é", "r1"]
        assert size < first_end or OUT.read_bytes().startswith(whole[:first_end])


def test_lines_may_be_added_moved_and_mended_between_runs(batch):
    a, b, c, d = numbered(4)
    write(a, "{oops", request("r1", prompt="Hi", temprature=1), request("gone", prompt=[-1]), c)
    assert batch().status == 1
    OUT.chmod(0o600)
    write(c, d, b, a)
    assert (batch().status, sorted(batch.sent)) == (0, [1, 3])
    assert ids() == ["r2", "r3", "r1", "r0"]
    assert OUT.stat().st_mode & 0o777 == 0o600


def test_failures_are_run_again_only_when_asked(batch):
    async def break_one(seed):
        if seed == 1:
            raise ShoalError("it broke")

    write(*numbered(2))
    healthy, batch.before = batch.before, break_one
    assert batch().status == 1
    batch.before = healthy
    assert (batch().status, batch.sent) == (1, [])
    assert (batch("--retry-failed").status, batch.sent, ids()) == (0, [1], ["r0", "r1"])


def test_an_output_that_is_not_this_batchs_is_left_alone(batch, shoal):
    write(*numbered(2))
    batch()
    ours = OUT.read_bytes()
    write(request("other", prompt=[-1]))
    OUT.unlink()
    batch()
    for content, lines, cause in [
        (OUT.read_bytes(), numbered(2), "results of another input"),
        (ours + b'{"id', numbered(1), "'r1', which is not in this input"),
        (ours, [request("r0", prompt="Bye")], "before line 1 of the input changed"),
        (b"my notes", numbered(2), "line 1 is not a result"),
        (ours[:30] + b"\n" + ours, numbered(2), "line 1 is not a result"),
    ]:
        write(*lines)
        OUT.write_bytes(content)
        assert batch().failed_with(cause)
        assert (OUT.read_bytes(), batch.sent) == (content, [])
    OUT.write_bytes(ours)
    assert shoal("batch", "in.jsonl", "-o", OUT, "--model=other").failed_with("another name")
    with OUT.open() as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert batch().failed_with("another run is writing")
    OUT.unlink()
    OUT.symlink_to("in.jsonl")
    assert batch().failed_with("overwrite the input")


def test_a_busy_server_is_waited_out_with_few_lines_open(batch):
    refusals, waiting = [Overloaded("full", 0)] * 5, []

    async def refuse_at_first(seed):
        waiting.append(seed)
        await asyncio.sleep(0.005)
        assert len(waiting) <= 3
        waiting.remove(seed)
        if refusals:
            raise refusals.pop()

    batch.before = refuse_at_first
    write(*numbered(10))
    assert (batch("--concurrency=3").status, len(batch.sent), len(ids())) == (0, 15, 10)


@pytest.mark.parametrize(("lost", "answered"), [({1}, 9), (range(2, 10), 2)])
def test_an_outage_is_no_result(batch, lost, answered):
    async def refuse(seed):
        if seed in lost:
            raise Unavailable("no replica")

    write(*numbered(10))
    healthy, batch.before = batch.before, refuse
    done = batch("--concurrency=1", "--retry-for=0.02")
    assert (done.status, len(ids())) == (75, answered)
    assert "no replica" in done.err
    assert len(set(batch.sent)) <= answered + 2
    batch.before = healthy
    assert (batch().status, sorted(batch.sent)) == (0, sorted(lost))


def test_a_line_that_hangs_is_left_open_and_the_others_run(batch):
    batch.before = lambda seed: asyncio.sleep(60 * (seed == 0))
    write(*numbered(2))
    done = batch("--timeout=1", "--retry-for=0", "--concurrency=1")
    assert (done.status, ids()) == (75, ["r1"])
    assert "line 1: left for the next run: no reply came" in done.err


def test_a_lost_connection_is_tried_again_and_a_lost_server_ends_the_run(batch, server):
    other = Fronts(server.backend, server.settings.model)

    async def cut(seed):
        if batch.sent.count(seed) == 1:
            for connection in list(other._servers._http.server_state.connections):
                connection.transport.abort()
        if seed == 2:
            other._servers._http.stop_listening()
            await asyncio.sleep(60)

    batch.before = cut
    write(*numbered(9))
    done = batch("--concurrency=1", "--retry-for=0.5", url=other.url)
    other.close()
    assert (done.status, batch.sent[:4], ids()) == (75, [0, 0, 1, 1], ["r0", "r1"])
    assert "cannot reach" in done.err
    assert batch(url=other.url)[0] == 75


def test_what_cannot_start_says_why_and_writes_nothing(batch, server):
    write(*numbered(1))
    assert batch(key="wrong").failed_with("key is not valid")
    assert batch(url=f"{server.url}/elsewhere").failed_with("HTTP 404")
    assert batch("--model=any").failed_with("not both")
    assert batch("--dtype=float32").failed_with("--dtype")
    write({"prompt": "Hi"})
    assert batch().failed_with("no request in OpenAI's batch format; line 1: custom_id")
    assert not OUT.exists()


def test_https_is_trusted_by_its_certificate(batch, server, tmp_path):
    cert, key = write_certificate(tmp_path)
    secure = Fronts(server.backend, server.settings.model, tls_cert=cert, tls_key=key)
    write(*numbered(1))
    doubted = batch(url=f"https://127.0.0.1:{secure.port}")
    trusted = batch("--tls-ca", cert, url=f"127.0.0.1:{secure.port}")
    secure.close()
    assert doubted.failed_with("TLS failed")
    assert (trusted.status, ids()) == (0, ["r0"])


def test_pipes_work_at_both_ends(shoal, server):
    flags = ["--server", server.url.removeprefix("http://"), "--api-key=key"]
    done = shoal("batch", "-i", "-", *flags, stdin=json.dumps(numbered(2), indent=2))
    assert sorted(json.loads(line)["custom_id"] for line in done.out.splitlines()) == ["r0", "r1"]


def test_in_process_it_answers_as_a_server_does(shoal, tiny_llama, monkeypatch):
    lines = [
        request("a", prompt=["one", "two"], max_tokens=5, n=2, seed=1, logprobs=2, model="tiny"),
        request("b", "/v1/chat/completions", messages=HELLO, max_tokens=5, seed=2),
        request("c", prompt="x" * 3000),
        request("d", "/tokenize", prompt="one"),
    ]
    write(*lines)
    settings = EngineSettings(model=tiny_llama, dtype="float32", threads=1, num_blocks=64)
    fronts = Fronts(EngineBackend(settings), tiny_llama, served_model_name="tiny")
    replies = [fronts.http.post(line["url"], json=line["body"]) for line in lines]
    fronts.close()
    fronts.backend.engine.close()

    monkeypatch.setenv("SHOAL_API_KEY", "unused")
    flags = ["--model", tiny_llama, "--served-model-name", "tiny", "--max_num_seqs", "8", *ENGINE]
    assert shoal("batch", "-i", "in.jsonl", "--output_file", OUT, *flags)[:2] == (1, "")
    for result, reply in zip(results(), replies, strict=True):
        assert result["response"]["status_code"] == reply.status_code
        varying = {"id": None, "created": None}
        assert result["response"]["body"] | varying == reply.json() | varying


def test_an_engine_that_fails_leaves_its_lines_open(shoal, tiny_llama, monkeypatch):
    write(*numbered(2))
    monkeypatch.setattr(Engine, "step", lambda self: 1 / 0)
    done = shoal("batch", "-o", OUT, "--model", tiny_llama, *ENGINE, "in.jsonl")
    assert (done.status, results()) == (1, [])
    assert "the engine failed" in done.err


def test_a_killed_run_loses_nothing_and_repeats_nothing(shoal, tiny_llama):
    write(*(request(n, prompt="Hi", max_tokens=40, ignore_eos=True) for n in range(60)))
    arguments = ["batch", "in.jsonl", "-o", OUT, "--model", tiny_llama, *ENGINE]
    command = [sys.executable, "-m", "shoal.cluster.cli", *arguments, "--concurrency=1"]
    with subprocess.Popen(command) as process:
        try:
            wait_for(lambda: OUT.exists() and OUT.read_bytes().count(b"\n") >= 3, 120)
            process.send_signal(signal.SIGSTOP)
            assert not psutil.Process(process.pid).net_connections()
            assert shoal(*arguments).failed_with("another run is writing")
        finally:
            process.kill()
    kept = OUT.read_bytes().rpartition(b"\n")[0]
    done = shoal(*arguments)
    assert (done.status, ids()) == (0, list(range(60)))
    assert OUT.read_bytes().startswith(kept)
    assert 3 <= int(done.err.split()[1]) < 60


def test_the_input_is_told_from_the_files_of_flags(shoal, tiny_llama):
    write(request("a", prompt="Hi", max_tokens=1))
    Path("vllm.yaml").write_text(f"model: {tiny_llama}")
    done = shoal(
        "batch", *ENGINE, "--enforce-eager", "in.jsonl", "--config", "vllm.yaml", "-o", OUT
    )
    assert (done.status, ids()) == (0, ["a"])


def test_download_dir_is_where_the_model_is_looked_for():
    script = """
from shoal.cluster.cli import run
run(["batch", "absent.jsonl", "--model", "org/name", "--download-dir", "/models"])
from huggingface_hub.constants import HF_HUB_CACHE
print(HF_HUB_CACHE)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "/models\n"
