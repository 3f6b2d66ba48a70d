"""Calls each model over HTTP and over gRPC."""

import json
import os
import sys
from http.client import HTTPConnection
from typing import Any

from shoal.cluster.cli.flags import first_key
from shoal.cluster.client import Client
from shoal.engine.errors import ShoalError

TIMEOUT_S = 600  # a replica may have to start first

host, http_port, grpc_port = sys.argv[1:]
key = first_key(os.environ.get("SHOAL_API_KEY"))
for tenant in json.loads(os.environ.get("SHOAL_TENANTS", "{}")).values():
    keys = tenant["api_key"]
    key = key or first_key(keys if isinstance(keys, str) else json.dumps(keys))

TEXT, QUERY, DOCUMENTS = "Fish swim in", "Who swims?", ["Birds fly.", "Fish swim."]


def post(route: str, **body: object) -> Any:
    connection = HTTPConnection(host, int(http_port), timeout=TIMEOUT_S)
    bearer = {"authorization": f"Bearer {key}"} if key else {}
    connection.request(
        "POST", route, json.dumps(body), {"content-type": "application/json"} | bearer
    )
    reply = connection.getresponse()
    if reply.status != 200:
        raise ShoalError(f"HTTP answered {reply.status}: {reply.read()!r}")
    return json.load(reply)


def ask(client: Client, model: str, tasks: list[str]) -> tuple[object, object]:
    """What HTTP and gRPC answer."""
    if "embed" in tasks:
        vector = post("/v1/embeddings", model=model, input=TEXT)["data"][0]["embedding"]
        [other] = client.embed([TEXT], model=model, timeout=TIMEOUT_S).embeddings
        return f"{len(vector)} numbers", f"{len(other.values)} numbers"
    if "rerank" in tasks:
        best = post("/v1/rerank", model=model, query=QUERY, documents=DOCUMENTS)["results"][0]
        ranked = client.rerank(QUERY, DOCUMENTS, model=model, timeout=TIMEOUT_S)
        return DOCUMENTS[best["index"]], DOCUMENTS[ranked.results[0].index]
    choice = post("/v1/completions", model=model, prompt=TEXT, max_tokens=8)["choices"][0]
    answer = client.generate(TEXT, model=model, max_new_tokens=8, timeout=TIMEOUT_S)
    return choice["text"], answer.choices[0].text


faults = []
with Client(f"{host}:{grpc_port}", api_key=key) as client:
    status = client.status(timeout=TIMEOUT_S)
    for each in status.models or [status]:
        try:
            over_http, over_grpc = ask(client, each.model, each.tasks)
        except ShoalError as error:
            faults.append(f"{each.model}: {error}")
            continue
        heading = f"{each.model}\n" if status.models else ""
        print(f"{heading}HTTP: {over_http!a}\ngRPC: {over_grpc!a}")
sys.exit("\n".join(faults) or None)
