"""Hosts in network namespaces, each with a link to one bridge. Use it only in the sandbox."""

import ctypes
import json
import os
import subprocess
from contextlib import contextmanager

HUB = "10.77.0.1"  # the bridge's own address, which the clients and Valkey use

_CLONE_NEWNET = 0x40000000


def _run(line):
    subprocess.run(line.split(), check=True)


class Network:
    def __init__(self, hosts):
        self.addresses = {host: f"10.77.0.{number}" for number, host in enumerate(hosts, 2)}
        _run("ip link set lo up")
        _run("ip link add hub up type bridge")
        _run(f"ip address add {HUB}/24 dev hub")
        for host, address in self.addresses.items():
            _run(f"ip netns add {host}")
            _run(f"ip link add to-{host} up master hub type veth peer name eth0 netns {host}")
            _run(f"ip -n {host} address add {address}/24 dev eth0")
            _run(f"ip -n {host} link set eth0 up")
            _run(f"ip -n {host} link set lo up")

    @contextmanager
    def cut(self, host):
        """Packets vanish both ways, and neither end is told."""
        _run(f"ip link set to-{host} nomaster")
        try:
            yield
        finally:
            _run(f"ip link set to-{host} master hub")

    @contextmanager
    def slowed(self, host, rate):
        """Both ways. What would wait for more than 0.3 s is dropped."""
        ends = [("tc", f"to-{host}"), (f"tc -n {host}", "eth0")]
        for tc, device in ends:
            _run(f"{tc} qdisc add dev {device} root tbf rate {rate} burst 8kb latency 300ms")
        try:
            yield
        finally:
            for tc, device in ends:
                _run(f"{tc} qdisc del dev {device} root")

    def is_full(self, host):
        """Whether a slowed link holds back more than a few packets of what the host sends."""
        shown = subprocess.check_output(f"tc -n {host} -json -s qdisc show dev eth0".split())
        return json.loads(shown)[0]["backlog"] > 2**13

    @contextmanager
    def on(self, host):
        """Processes that this thread starts meanwhile run on `host`."""
        with open("/proc/thread-self/ns/net") as own, open(f"/run/netns/{host}") as other:
            _enter(other)
            try:
                yield
            finally:
                _enter(own)


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
