"""Certificates and keys, from files as people save them to the form that TLS libraries take."""

import os
import ssl
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from shoal.engine.errors import SetupError
from shoal.engine.text.files import read_lines


def read_certificates(path: Path) -> bytes:
    if b"CERTIFICATE-----" not in (pem := _read_pem(path)):
        raise SetupError(f"{path} holds no PEM certificate")
    return pem


def read_private_key(path: Path) -> bytes:
    if b"PRIVATE KEY-----" not in (pem := _read_pem(path)):
        raise SetupError(f"{path} holds no PEM private key")
    return pem


def client_context(ca_file: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cadata=read_certificates(ca_file).decode())
    except ssl.SSLError:
        raise SetupError(f"the PEM certificate in {ca_file} is damaged") from None


def server_context(cert_file: Path, key_file: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    chain, key = read_certificates(cert_file), read_private_key(key_file)
    try:
        with _as_file(chain) as chain_path, _as_file(key) as key_path:
            context.load_cert_chain(chain_path, key_path, password="")
    except ssl.SSLError:
        raise SetupError(
            "tls_cert and tls_key must be a PEM certificate and its unencrypted private key"
        ) from None
    return context


def _read_pem(path: Path) -> bytes:
    """The blocks are ASCII. The notes around them may be in any encoding, and mean nothing."""
    return "".join(f"{line.strip()}\n" for line in read_lines(path)).encode("ascii", "replace")


@contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """`ssl` loads a key only from a path. This one has no name, and on Linux is on no disk."""
    in_memory = hasattr(os, "memfd_create")
    with open(os.memfd_create("pem"), "r+b") if in_memory else tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        yield f"/dev/fd/{file.fileno()}"
