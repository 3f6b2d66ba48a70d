import io
import os
from typing import NamedTuple

import pytest

from shoal.cluster.cli import run
from tests.cluster.api.backends import ScriptedBackend
from tests.cluster.api.fronts import Fronts


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def failed_with(self, text):
        """One line on standard error, and nothing else."""
        return self.status > 0 and not self.out and self.err.count("\n") == 1 and text in self.err


@pytest.fixture
def shoal(capsys, monkeypatch, tmp_path):
    """Runs a command line in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    for name in os.environ.keys() & {"SHOAL_SERVER", "SHOAL_API_KEY", "FORCE_COLOR"}:
        monkeypatch.delenv(name)

    def shoal(*args, stdin=""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        return Result(run([*map(str, args)]), *capsys.readouterr())

    return shoal


@pytest.fixture
def fronts(tiny_llama, shoal, monkeypatch):
    """Real HTTP and gRPC fronts over a script, which `shoal` finds through its variables."""
    fronts = Fronts(ScriptedBackend(), tiny_llama, api_key="key", admin_key="admin")
    monkeypatch.setenv("SHOAL_SERVER", fronts.address)
    monkeypatch.setenv("SHOAL_API_KEY", "key,another")
    yield fronts
    fronts.close()
