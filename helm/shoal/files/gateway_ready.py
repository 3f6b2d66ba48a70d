"""Succeeds if this pod's proxy takes requests, and the model has loaded since the pod started."""

import sys
import tempfile
from http.client import HTTPConnection
from pathlib import Path


def require(path: str) -> None:
    connection = HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=4)
    connection.request("GET", path)
    if (status := connection.getresponse().status) != 200:
        sys.exit(f"{path} answered {status}")


require("/-/healthz")
# Later loads do not count: gateways queue requests meanwhile, which an empty Service cannot.
loaded = Path(tempfile.gettempdir(), "shoal-has-served")
if not loaded.exists():
    require("/health")
    loaded.touch()
