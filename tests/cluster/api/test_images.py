"""Images through every front, to a real engine."""

import base64
import struct
import subprocess
import sys
import threading
import zlib
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from shoal.cluster.api.images import intake
from shoal.cluster.client import Client
from shoal.cluster.config.model import Config
from shoal.cluster.gateway.placing import placement_request
from shoal.engine.settings import EngineSettings
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import EngineBackend, ScriptedBackend
from tests.cluster.api.fronts import Fronts, rpc_error, wait_for
from tests.vision_models import chat_of, data_url, file_of, picture, save_vision_model

PNG = file_of(picture(0))
GREEDY = {"temperature": 0, "max_tokens": 6}


def asking(*urls, text="What is it?"):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "low"}} for url in urls]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def anthropic_image(data=PNG):
    encoded = base64.b64encode(data).decode()
    return {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded},
    }


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("vision"), "qwen3_vl")


@pytest.fixture(scope="module")
def fronts(oracle):
    settings = EngineSettings(model=str(oracle.folder), threads=1, num_blocks=128)
    fronts = Fronts(EngineBackend(settings), str(oracle.folder))
    yield fronts
    fronts.close()
    fronts.backend.engine.close()


@pytest.fixture
def scripted(serve, oracle):
    return lambda backend=None, **settings: serve(backend, str(oracle.folder), **settings)


def post(fronts, path, **body):
    reply = fronts.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    return reply.json()


def test_every_front_gives_the_answer_of_transformers(fronts, oracle):
    prompt, tokens, _ = oracle.answer(chat_of(picture(0), "What is it?"))
    text, messages = (
        oracle.processor.decode(tokens, skip_special_tokens=True),
        asking(data_url(PNG)),
    )
    reply = fronts.chat(messages, return_token_ids=True, **GREEDY)
    assert (reply["prompt_token_ids"], reply["choices"][0]["token_ids"]) == (prompt, tokens)
    assert post(fronts, "/tokenize", messages=messages)["tokens"] == prompt

    parts = [
        {"type": "input_image", "image_url": data_url(PNG)},
        {"type": "input_text", "text": "What is it?"},
    ]
    items = [{"role": "user", "content": parts}]
    reply = post(fronts, "/v1/responses", input=items, temperature=0, max_output_tokens=6)
    assert (reply["output"][0]["content"][0]["text"], reply["usage"]["input_tokens"]) == (
        text,
        len(prompt),
    )

    blocks = [
        {"role": "user", "content": [anthropic_image(), {"type": "text", "text": "What is it?"}]}
    ]
    assert post(fronts, "/v1/messages", messages=blocks, **GREEDY)["content"][0]["text"] == text
    assert post(fronts, "/v1/messages/count_tokens", messages=blocks)["input_tokens"] == len(prompt)

    with Client(fronts.address) as client:
        for given in (messages, chat_of(picture(0), "What is it?")):
            reply = client.generate(messages=given, max_new_tokens=6)
            assert list(reply.choices[0].token_ids) == tokens
    parts = [pb.ContentPart(image_url=data_url(PNG)), pb.ContentPart(text="What is it?")]
    message = pb.ChatMessage(role="user", parts=parts)
    assert list(fronts.stub.Tokenize(pb.TokenizeRequest(messages=[message])).token_ids) == prompt
    message.content = "too"
    assert "not both" in rpc_error(fronts.stub.Tokenize, pb.TokenizeRequest(messages=[message]))[1]
    assert fronts.backend.engine.loop.stats().encoded_images == 2  # the client made its own file


def test_a_tool_s_result_may_hold_an_image(scripted):
    fronts, url = scripted(), data_url(PNG)
    call = {"id": "c", "function": {"name": "look", "arguments": "{}"}}
    question = {"role": "user", "content": "Look."}
    result = {
        "role": "tool",
        "tool_call_id": "c",
        "content": asking(url, text="Done")[0]["content"],
    }
    fronts.chat([question, {"role": "assistant", "tool_calls": [call]}, result])
    output = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "Done"}]
    items = [
        {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": output},
    ]
    post(fronts, "/v1/responses", input=[question, *items])
    use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
    blocks = [anthropic_image(), {"type": "text", "text": "Done"}]
    answer = {"type": "tool_result", "tool_use_id": "c", "content": blocks}
    turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}]
    post(fronts, "/v1/messages", messages=[question, *turns], max_tokens=5)
    first, *others = [(each.prompt_ids, each.images) for each in fronts.backend.submitted]
    assert others == [first, first]
    assert [image.data for image in first[1]] == [PNG]
    assert "<|image_pad|><|vision_end|>Done" in fronts.model.vocabulary.decode(first[0])


@pytest.mark.parametrize("count", [0, 1, 2])
def test_text_that_spells_an_image_stays_text(scripted, oracle, count):
    fronts, spelt = scripted(), "<|vision_start|><|image_pad|><|vision_end|> <|image_pad|>"
    ids = post(fronts, "/tokenize", messages=asking(*[data_url(PNG)] * count, text=spelt))["tokens"]
    assert ids.count(oracle.model.config.image_token_id) == 15 * count
    assert spelt in oracle.processor.decode(ids, skip_special_tokens=True)


def test_a_resumed_stream_goes_on_with_its_image(fronts):
    message = pb.ChatMessage(role="user", parts=[pb.ContentPart(image=file_of(picture(5)))])
    options = pb.GenerationOptions(max_new_tokens=8, do_sample=True, seed=1, ignore_eos=True)
    request = pb.GenerateRequest(messages=[message], options=options)
    whole = list(fronts.stub.Generate(request).choices[0].token_ids)
    request.options.cache_salt = "as on another replica"
    request.resume.choices.add(token_ids=whole[:3])
    assert list(fronts.stub.Generate(request).choices[0].token_ids) == whole[3:]


def test_the_router_names_blocks_as_the_engine_does(fronts):
    config, pool = Config(model="any"), fronts.backend.engine.loop
    for seed in (6, 7):
        fronts.chat(asking(data_url(file_of(picture(seed)))), **GREEDY)
    first, second = (
        placement_request(request, fronts.model.form, config).block_hashes
        for request in fronts.backend.submitted[-2:]
    )
    assert first
    assert not {*first} & {*second}
    assert {*first, *second} <= {*pool.cache_changes(full=True)[0]}


def claiming(width, height):
    """A PNG whose header alone is of that size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("files", "limits", "message"),
    [
        ([PNG] * 3, {"max_images": 2}, "3 images are over the limit of 2 (limits.max_images)"),
        ([PNG], {"max_image_size": 100}, "(limits.max_image_size)"),
        ([PNG, claiming(9000, 8000)], {}, "image 2: 9000 by 8000: 72000000 pixels are over"),
        ([claiming(60000, 60000)], {}, "image 1: it has too many pixels"),
        ([PNG, PNG], {"max_total_pixels": 1000}, "(limits.max_total_pixels)"),
        ([PNG, PNG[:-900]], {}, "image 2: its file is broken"),
        ([b"<svg/>"], {}, "image 1: it is not a JPEG, PNG, WebP or GIF file"),
        ([b""], {}, "image 1: it is not a JPEG"),
        ([file_of(picture(0, 300, 1))], {}, "image 1: this model cannot take 300 by 1 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_before_any_replica_sees_it(scripted, files, limits, message):
    fronts = scripted(limits=limits)
    assert message in fronts.refusal(messages=asking(*map(data_url, files)), stream=True)
    assert not fronts.backend.submitted


def test_a_gateway_decodes_a_conversation_s_image_once(scripted, monkeypatch):
    fronts, checked = scripted(), []
    monkeypatch.setattr(intake, "check_whole", checked.append)
    for text in ("What is it?", "And now?"):
        fronts.chat(asking(data_url(PNG), text=text))
    assert checked == [PNG]


def test_other_refusals(scripted, serve):
    messages = asking(data_url(PNG))
    assert "this model reads only text" in serve().refusal(messages=messages)
    assert "started with images off" in scripted(images="off").refusal(messages=messages)
    fronts = scripted()
    assert "cannot be cut" in fronts.refusal(messages=messages, truncate_prompt_tokens=20)
    assert fronts.chat(messages, truncate_prompt_tokens=200)
    assert "fetches no images" in fronts.refusal(messages=asking("http://127.0.0.1:1/a.png"))
    assert "not valid base64" in fronts.refusal(messages=asking("data:image/png;base64,*"))
    stored = [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]
    assert (
        "file_id: not supported" in fronts.http.post("/v1/responses", json={"input": stored}).text
    )


def test_a_gateway_holds_only_so_many_images(scripted):
    fronts = scripted(ScriptedBackend(ending=None), limits={"max_held_image_size": len(PNG) + 1})
    body = {"messages": asking(data_url(PNG)), "stream": True}
    with fronts.http.stream("POST", "/v1/chat/completions", json=body):
        assert "limits.max_held_image_size" in fronts.refusal(429, **body)
    wait_for(lambda: not fronts.service.active)
    assert post(fronts, "/tokenize", messages=body["messages"])


@pytest.fixture
def host():
    """A loopback server. `/slow` waits for the test's end."""
    ended, asked = threading.Event(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            if self.path == "/slow":
                ended.wait(30)
                return
            target = {
                "/loop": "/loop",
                "/moved": "/a.png",
                "/away": f"http://localhost:{port}/a.png",
            }
            status = 302 if self.path in target else 404 if self.path == "/none" else 200
            self.send_response(status)
            self.send_header("location", target.get(self.path, ""))
            self.end_headers()
            self.wfile.write(PNG * (9 if self.path == "/large" else 1))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        port = server.server_port
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"127.0.0.1:{port}", asked
        ended.set()
        server.shutdown()


def test_images_are_fetched_only_from_listed_hosts(scripted, host, monkeypatch):
    name, asked = host
    fronts = scripted(image_hosts=[name], limits={"max_image_size": 2 * len(PNG)})
    fronts.chat(asking(f"http://{name}/a.png", f"http://{name}/moved"))
    assert [image.data for image in fronts.backend.submitted[-1].images] == [PNG, PNG]
    asked.clear()
    other = name.replace("127.0.0.1", "localhost")
    for url, message in {
        f"http://{other}/a.png": "its host is not one of the server's image_hosts",
        f"http://{name}@{other}/a.png": "its host is not one",
        "http://127.0.0.1:99999/": "its URL is not valid",
        f"http://{name}/away": "redirected to a host that is not one",
        f"http://{name}/loop": "redirected more than 3 times",
        f"http://{name}/none": "status 404",
        f"http://{name}/large": "limits.max_image_size",
        f"https://{name}/a.png": "could not be fetched",
    }.items():
        assert message in fronts.refusal(messages=asking(url))
    assert "/a.png" not in asked
    monkeypatch.setattr(intake, "FETCH_S", 0.05)
    assert "did not arrive within" in fronts.refusal(messages=asking(f"http://{name}/slow"))
    bare = scripted(image_hosts=["127.0.0.1"])
    assert "is not one" in bare.refusal(messages=asking(f"http://{name}/a.png"))


def test_a_gateway_lays_images_out_without_torch(oracle):
    script = """
import sys
from shoal.cluster.api.model import ServedModel
from shoal.cluster.config.model import Config

model = ServedModel.load(Config(model=sys.argv[1]), without_torch=True)
print(model.template.image_markup().layout(24, 40).num_tokens)
for folder in ("gemma3", "gemma4", "pixtral", "idefics3", "smolvlm"):
    __import__(f"transformers.models.{folder}.image_processing_pil_{folder}")
print("torch" in sys.modules)
"""
    command = [sys.executable, "-P", "-c", script, oracle.folder]
    assert subprocess.check_output(command, text=True, timeout=120).split() == ["15", "False"]
