"""Generates a few tokens over HTTP and over gRPC."""

import json
import os
import sys
from http.client import HTTPConnection

from shoal.cluster.cli.flags import first_key
from shoal.cluster.client import Client

TIMEOUT_S = 600  # a replica may have to start first

host, http_port, grpc_port = sys.argv[1:]
key = first_key(os.environ.get("SHOAL_API_KEY"))
for tenant in json.loads(os.environ.get("SHOAL_TENANTS", "{}")).values():
    keys = tenant["api_key"]
    key = key or first_key(keys if isinstance(keys, str) else json.dumps(keys))

connection = HTTPConnection(host, int(http_port), timeout=TIMEOUT_S)
headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
body = json.dumps({"prompt": "Fish swim in", "max_tokens": 8})
connection.request("POST", "/v1/completions", body, headers)
reply = connection.getresponse()
if reply.status != 200:
    sys.exit(f"HTTP answered {reply.status}: {reply.read()!r}")
print(f"HTTP: {json.load(reply)['choices'][0]['text']!a}")

with Client(f"{host}:{grpc_port}", api_key=key) as client:
    answer = client.generate("Fish swim in", max_new_tokens=8, timeout=TIMEOUT_S)
print(f"gRPC: {answer.choices[0].text!a}")
