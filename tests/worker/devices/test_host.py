import subprocess
import sys

import pytest

from shoal.engine.errors import SetupError
from shoal.worker.devices import host
from shoal.worker.ranks.claim import Claim

MIB = 1 << 20


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_PROC", tmp_path)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


def test_the_tightest_enclosing_cgroup_counts_and_its_page_cache_is_free(cgroups):
    cgroups(
        {
            "self/cgroup": "0::/pod/app",
            "pod/app/memory.max": "max",
            "pod/memory.max": 500 * MIB,
            "pod/memory.current": 400 * MIB,
            "pod/memory.stat": f"anon 1\nactive_file {100 * MIB}\ninactive_file {50 * MIB}",
            "pod/cpu.max": "150000 100000",
        }
    )
    assert host.host_memory() == (500 * MIB, 250 * MIB)
    assert host.host_cores() == 1


def test_a_first_version_cgroup_mounted_at_a_containers_root(cgroups):
    cgroups(
        {
            "self/cgroup": "4:memory:/docker/abc\n1:cpu,cpuacct:/docker/abc",
            "memory/memory.limit_in_bytes": 300 * MIB,
            "memory/memory.usage_in_bytes": 100 * MIB,
            "memory/memory.stat": f"total_inactive_file {20 * MIB}",
            "cpu,cpuacct/cpu.cfs_quota_us": 50000,
            "cpu,cpuacct/cpu.cfs_period_us": 100000,
        }
    )
    assert host.host_memory() == (300 * MIB, 220 * MIB)
    assert host.host_cores() == 1


def test_ranks_divide_the_cores(monkeypatch):
    monkeypatch.setattr(host, "host_cores", lambda: 8)
    monkeypatch.delenv("SHOAL_THREADS", raising=False)
    assert [host.threads_per_rank(ranks) for ranks in (1, 3, 20)] == [8, 2, 1]
    monkeypatch.setenv("SHOAL_THREADS", "many")
    with pytest.raises(SetupError, match="SHOAL_THREADS"):
        host.threads_per_rank(1)


@pytest.mark.skipif(sys.platform != "linux", reason="claims are read from /proc")
def test_a_replica_sees_what_its_siblings_hold_until_they_end(tmp_path):
    key = tmp_path.name
    script = f"""
from shoal.worker.ranks.claim import Claim
claim, held = Claim({key!r}), b"x" * {100 * MIB}
print(flush=True)
input()
"""
    own, unrelated = Claim(key), Claim("another-model")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as sibling:
        sibling.stdout.readline()
        seen = own.held_by_all(), unrelated.held_by_all()
        sibling.communicate(b"\n")
    assert seen == pytest.approx((100 * MIB, 0), abs=10 * MIB)
    assert own.held_by_all() < 10 * MIB
    own.close()
    unrelated.close()
