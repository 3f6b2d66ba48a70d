from contextlib import closing

import httpx
import pytest

from shoal.cluster.client import Client
from shoal.cluster.transport.pem_files import client_context, server_context
from shoal.engine.errors import SetupError
from tests.cluster.api.backends import ScriptedBackend
from tests.cluster.api.fronts import Fronts, write_certificate

SAVED = {
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16 and crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "indented": lambda text: ("\n" + text).replace("\n", "\n  ").encode(),
    "a note in windows-1252": lambda text: f"friendlyName: Café\n{text}".encode("cp1252"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_both_ends_of_both_protocols_read_files_as_people_save_them(save, tiny_llama, tmp_path):
    cert, key = write_certificate(tmp_path)
    for path in (cert, key):
        path.write_bytes(save(path.read_text()))
    with closing(Fronts(ScriptedBackend(), tiny_llama, tls_cert=cert, tls_key=key)) as fronts:
        url = f"https://127.0.0.1:{fronts.port}/health"
        assert httpx.get(url, verify=client_context(cert)).status_code == 200
        with Client(fronts.address, tls=cert) as client:
            assert client.status().replicas


def test_the_file_at_fault_is_named(tmp_path):
    cert, key = write_certificate(tmp_path)
    with pytest.raises(SetupError, match="key holds no PEM certificate"):
        Client(tls=key)
    with pytest.raises(SetupError, match="cert holds no PEM private key"):
        server_context(cert, cert)
    with pytest.raises(SetupError, match=r"cannot read .*absent: No such file"):
        server_context(cert, tmp_path / "absent")
    cert.write_text(cert.read_text().replace("MII", "", 1))
    with pytest.raises(SetupError, match="cert is damaged"):
        client_context(cert)


def test_the_key_of_another_certificate_is_refused(tmp_path, tmp_path_factory):
    cert, _ = write_certificate(tmp_path)
    _, other_key = write_certificate(tmp_path_factory.mktemp("other"))
    with pytest.raises(SetupError, match="its unencrypted private key"):
        server_context(cert, other_key)
