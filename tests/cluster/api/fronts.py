"""Runs both fronts on loopback ports, over any backend, on a thread's event loop."""

import asyncio
import datetime
import json
import os
import shutil
import threading
import time
from functools import cache, cached_property
from ipaddress import ip_address
from pathlib import Path

import grpc
import httpx
import openai
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.model_table import ModelTable
from shoal.cluster.api.servers import Servers
from shoal.cluster.api.service import Service
from shoal.cluster.api.settings import ApiSettings
from shoal.engine.settings import EngineSettings
from shoal.protos.generation_pb2_grpc import GenerationServiceStub

ROOT = Path(__file__).parents[3]
HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Paris", "Oslo"]}},
            "required": ["city"],
        },
    },
}
WEATHER_CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'


class Settings(ApiSettings, EngineSettings):
    port: int = 0
    grpc_port: int = 0


@cache
def _server_loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, _server_loop()).result(30)


class Fronts:
    def __init__(self, backend, model, beside=(), tracing=None, **settings):
        """`beside` are other fronts, whose models these serve too."""
        self.backend = backend
        self.settings = Settings(model=model, **settings)
        self.log = []
        self.model = ServedModel.load(self.settings)
        run(backend.attach(self.model))
        models = ModelTable([(fronts.model, fronts.backend) for fronts in (self, *beside)])
        self.service = Service(
            self.settings,
            models,
            log=lambda line: self.log.append(json.loads(line)),
            tracing=tracing,
        )
        self._servers = run(Servers.start(self.service))
        self.port = self._servers.http_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.address = f"127.0.0.1:{self._servers.grpc_port}"
        self.http = httpx.Client(base_url=self.url, timeout=60, trust_env=False, verify=False)
        self.channel = grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)])
        self.stub = GenerationServiceStub(self.channel)

    @cached_property
    def openai(self):
        return openai.OpenAI(
            **self.openai_settings, http_client=openai.DefaultHttpxClient(trust_env=False)
        )

    @property
    def openai_settings(self):
        return {"base_url": f"{self.url}/v1", "api_key": "none", "max_retries": 0}

    def complete(self, **body):
        return self._ok("/v1/completions", body).json()

    def chat(self, messages=HELLO, **body):
        return self._ok("/v1/chat/completions", {"messages": messages, **body}).json()

    def events(self, **body):
        """The JSON events of a streamed completion or chat."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        *events, done, rest = self._ok(path, body | {"stream": True}).text.split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def refusal(self, status=400, **body):
        """The message of the error that a completion or a chat gets."""
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        reply = self.http.post(path, json=body)
        assert reply.status_code == status, reply.text
        assert reply.json()["error"].keys() == {"message", "type", "param", "code"}
        return reply.json()["error"]["message"]

    def stop(self):
        """Cuts open requests, as the loss of a gateway does."""
        run(self._servers.stop())

    def close(self):
        self.http.close()
        self.channel.close()
        self.stop()
        run(self.backend.detach())

    def _ok(self, path, body):
        reply = self.http.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply


def wait_for(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


def rpc_error(call, *args, **kwargs):
    """The name of the status that a call fails with, and its details."""
    with pytest.raises(grpc.RpcError) as caught:  # noqa: PT012
        reply = call(*args, **kwargs)
        list(reply if isinstance(reply, grpc.Call) else ())
    return caught.value.code().name, caught.value.details()


def write_certificate(folder, addresses=("127.0.0.1",)):
    """The files of a self-signed certificate for these IP addresses, and of its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "localhost")])
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ip_address(a)) for a in addresses]), False
        )
        .sign(key, hashes.SHA256())
    )
    cert_file, key_file, pem = folder / "cert", folder / "key", serialization.Encoding.PEM
    cert_file.write_bytes(certificate.public_bytes(pem))
    key_file.write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return cert_file, key_file


def program(name):
    """The path of a program that CI must have, and a developer need not."""
    path = shutil.which(name) or shutil.which(name, path=ROOT / ".tools" / "bin")
    if path is None:
        missing(f"{name} is not installed")
    return path


def missing(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)
