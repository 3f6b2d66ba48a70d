"""With Ray's TLS on, requests and KV are encrypted, and only members are let in."""

import asyncio
import os

import pytest

from shoal.cluster.transport import connections, wire
from shoal.cluster.transport.channel import Channel
from shoal.cluster.transport.listener import Listener
from tests.cluster.api.fronts import write_certificate
from tests.cluster.traffic import until
from tests.cluster.transfer.doubles import FaultyLink, ask, asking


@pytest.fixture
def new_certificate(tmp_path, monkeypatch):
    def make():
        certificate, key = write_certificate(tmp_path)
        for name, path in (
            ("SERVER_CERT", certificate),
            ("SERVER_KEY", key),
            ("CA_CERT", certificate),
        ):
            monkeypatch.setenv(f"RAY_TLS_{name}", str(path))
        monkeypatch.setenv("RAY_USE_TLS", "1")

    return make


@pytest.mark.parametrize("has_tls", [False, True])
async def test_kv_can_be_read_on_the_wire_only_without_tls(make_rig, new_certificate, has_tls):
    if has_tls:
        new_certificate()
    rig = make_rig()
    _, giver = await rig.add_replica("a")
    await rig.add_replica("b")
    expected, *_ = await ask(rig, asking(), "a")
    async with FaultyLink().before(rig.gateway.fleet.links["a"]) as link:
        assert (await ask(rig, asking(), "b", "a"))[:2] == (expected, 100)
    page = next(giver.pages.export(giver.pages.hottest(1 << 20)[:1]))[0]
    assert (page.data[:64] in link.seen) != has_tls


async def test_large_messages_pass_both_ways_from_other_threads(new_certificate):
    new_certificate()
    ends, got = [], ([], [])
    listener = Listener("127.0.0.1", ends.append)
    ends.append(await Channel.connect(listener.endpoint))
    await until(lambda: len(ends) == 2)
    sent = [wire.Cancel(os.urandom(size).hex()) for size in (1, 2_000_000, 9000, 3) * 3]
    for end, inbox in zip(ends, got, strict=True):
        end.receive(wire.Cancel, inbox.append, list)
    await asyncio.gather(*(asyncio.to_thread(list, map(end.send, sent)) for end in ends))
    await until(lambda: got == (sent, sent))
    for each in (*ends, listener):
        each.close()


@pytest.mark.parametrize("caller", ["plain", "another authority"])
async def test_the_secret_alone_is_not_enough(new_certificate, monkeypatch, caller):
    new_certificate()
    contexts = {True: connections.tls_context(is_server=True), False: None}
    if caller != "plain":
        trusted = os.environ["RAY_TLS_CA_CERT"]
        trusted = await asyncio.to_thread(lambda: open(trusted).read())  # noqa: SIM115
        new_certificate()
        contexts[False] = connections.tls_context(is_server=False)
        contexts[False].load_verify_locations(cadata=trusted)
    monkeypatch.setattr(connections, "tls_context", lambda is_server: contexts[is_server])
    admitted = []
    listener = Listener("127.0.0.1", admitted.append)
    with pytest.raises(OSError):  # noqa: PT011, PT012
        connection = await connections.dial(listener.endpoint, b"c")
        with connection:
            await connections.read_exactly(connection, 1000)
    listener.close()
    assert not admitted
