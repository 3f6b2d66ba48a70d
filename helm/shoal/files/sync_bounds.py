"""Gives running RayClusters the pod counts of their RayService, which KubeRay does not."""

import json
import os
import ssl
import sys
from http.client import HTTPSConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

account, selector, bounds = Path(sys.argv[1]), sys.argv[2], json.loads(sys.argv[3])
clusters = f"/apis/ray.io/v1/namespaces/{(account / 'namespace').read_text()}/rayclusters"


def call(method: str, path: str, patch: object = None) -> Any:
    connection = HTTPSConnection(
        os.environ["KUBERNETES_SERVICE_HOST"],
        int(os.environ["KUBERNETES_SERVICE_PORT"]),
        timeout=30,
        context=ssl.create_default_context(cafile=account / "ca.crt"),
    )
    headers = {
        "authorization": f"Bearer {(account / 'token').read_text()}",
        "content-type": "application/json-patch+json",
    }
    connection.request(method, path, None if patch is None else json.dumps(patch), headers)
    reply = connection.getresponse()
    if reply.status != 200:
        sys.exit(f"{method} {path} answered {reply.status}: {reply.read()!r}")
    return json.load(reply)


for cluster in call("GET", f"{clusters}?{urlencode({'labelSelector': selector})}")["items"]:
    patch = [
        {"op": "add", "path": f"/spec/workerGroupSpecs/{index}/{field}", "value": count}
        for index, group in enumerate(cluster["spec"]["workerGroupSpecs"])
        if group["groupName"] in bounds
        for field, count in zip(
            ("minReplicas", "maxReplicas"), bounds[group["groupName"]], strict=True
        )
    ]
    call("PATCH", f"{clusters}/{cluster['metadata']['name']}", patch)
    print(cluster["metadata"]["name"], bounds)
