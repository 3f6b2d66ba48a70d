import os
import subprocess
import sys
from contextlib import closing

import pytest

from tests.cluster.api.backends import ScriptedBackend
from tests.cluster.api.fronts import Fronts, write_certificate


@pytest.fixture(scope="module")
def secure(tiny_llama, tmp_path_factory):
    cert, key = write_certificate(tmp_path_factory.mktemp("tls"))
    with closing(Fronts(ScriptedBackend(), tiny_llama, tls_cert=cert, tls_key=key)) as fronts:
        yield fronts


@pytest.mark.parametrize(
    "line",
    [
        "status --server {grpc}",
        "chat --server {grpc}",
        "generate Hi --server {grpc}",
        "generate --input - --server {grpc}",
        "bench {grpc} -n 1 --output-tokens 2",
        "bench https://127.0.0.1:{http} -n 1 --output-tokens 2",
    ],
)
def test_a_given_certificate_is_trusted(shoal, secure, line):
    args = line.format(grpc=secure.address, http=secure.port).split()
    result = shoal(*args, "--tls-ca", secure.settings.tls_cert, stdin='"Hi"')
    assert result.status == 0, result


def test_a_file_with_no_certificate_is_named(shoal, secure):
    for command in (["status"], ["bench", f"https://127.0.0.1:{secure.port}"]):
        result = shoal(*command, "--tls-ca", secure.settings.tls_key)
        assert result.failed_with("holds no PEM certificate"), result


def test_tls_is_never_dropped_for_a_plain_url(shoal, secure):
    assert shoal("bench", secure.url, "--tls").failed_with("https://")


def test_an_unknown_authority_gets_one_line(secure):
    """In a process of its own, since gRPC's library writes to standard error itself."""
    command = [sys.executable, "-m", "shoal.cluster.cli", "status", "--server", secure.address]
    env = {name: value for name, value in os.environ.items() if name != "GRPC_VERBOSITY"}
    done = subprocess.run([*command, "--tls"], capture_output=True, text=True, env=env, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1), done.stderr
    assert "CERTIFICATE_VERIFY_FAILED" in done.stderr
