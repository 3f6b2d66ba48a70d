"""Gives the soak a network, mounts and process ids of its own.

The network has no route out. However the soak ends, the kernel then removes every process, link
and file that it made.
"""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

SCRATCH = Path("/run/soak")

_PROGRAMS = ("unshare", "mount", "ip", "tc", "valkey-server")
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--mount-proc", "--fork", "--kill-child")
_TRIAL = """
mount -t tmpfs trial /run
ip link add hub up type bridge
ip netns add host
ip link add to-host up master hub type veth peer name eth0 netns host
ip netns exec host tc qdisc add dev eth0 root tbf rate 1mbit burst 8kb latency 300ms
tc -n host -json -s qdisc show dev eth0
"""
_INSIDE = "_SHOAL_SOAK_INSIDE"
_LAST_WORDS_S = 30


def obstacle():
    """Why the soak cannot run here, or None."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "the soak needs root on Linux, to make network namespaces"
    if absent := [name for name in _PROGRAMS if shutil.which(name) is None]:
        return f"the soak needs {' and '.join(absent)} on the PATH"
    trial = subprocess.run([*_UNSHARE, "sh", "-ec", _TRIAL], capture_output=True, text=True)
    refusal = f"this kernel or container refuses what the soak needs: {trial.stderr.strip()}"
    return refusal if trial.returncode else None


def enter():
    """Run this command line again in the sandbox. Only that run returns."""
    if _INSIDE not in os.environ or os.getpid() != 1:
        sys.exit(obstacle() or _run_inside())
    subprocess.run(["mount", "-t", "tmpfs", "soak", "/run"], check=True)
    SCRATCH.mkdir()
    os.environ["TMPDIR"] = str(SCRATCH)
    if soak := os.fork():
        _be_init(soak)


def _run_inside():
    """The sandbox's standard input closes when it should stop, even if this process is killed."""
    inside = subprocess.Popen(
        [*_UNSHARE, sys.executable, *sys.orig_argv[1:]],
        env=os.environ | {_INSIDE: "1"},
        stdin=subprocess.PIPE,
        start_new_session=True,
    )
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: inside.stdin.close())
    return inside.wait()


def _be_init(soak):
    """The first process must collect orphans, and all the others end with it."""

    def stop_when_told():
        os.read(0, 1)
        os.kill(soak, signal.SIGTERM)
        threading.Event().wait(_LAST_WORDS_S)
        os._exit(1)

    threading.Thread(target=stop_when_told, daemon=True).start()
    while (ended := os.wait())[0] != soak:
        pass
    os._exit(int(ended[1] != 0))
