import json

from google.protobuf.json_format import ParseDict
from rich.console import Console

from shoal.cluster.api.telemetry.metrics import cluster_metrics
from shoal.cluster.cli.status_view import Watcher, render
from shoal.cluster.client.connection import cluster_status
from shoal.cluster.status import CheckStatus, ClusterStatus, RankStatus, ReplicaStatus, RouterStatus
from shoal.cluster.terminal import console
from shoal.engine.errors import Unavailable
from shoal.protos import generation_pb2 as pb
from tests.cluster.api.backends import REPLICA


def cluster(generated_tokens=0, **fields):
    busy = ReplicaStatus(
        id="k3j9x0aa",
        state="ready",
        total_blocks=1_000_000,
        free_blocks=250_000,
        running=256,
        waiting=1024,
        served=123_456_789,
        generated_tokens=generated_tokens,
    )
    starting = ReplicaStatus(id="p0q1r2bb", state="starting", reason="loading")
    fields = {"model": "m", "router": RouterStatus(pid=1, policy="cache-aware")} | fields
    return ClusterStatus(replicas=[busy, starting], **fields)


def drawn(view, screen=None):
    screen = screen or Console(width=80)
    with screen.capture() as capture:
        screen.print(view)
    return capture.get()


def test_json_is_what_the_status_route_gives(shoal, fronts):
    over_http = fronts.http.get("/status", headers={"Authorization": "Bearer key"}).json()
    assert json.loads(shoal("status", "--json").out) == over_http
    assert "1 of 1 replicas ready" in shoal("status").out


def test_a_wrong_key_gets_one_line(shoal, fronts):
    assert shoal("status", "--api-key", "wrong").failed_with("key")


def test_a_replica_is_drained_by_the_start_of_its_id(shoal, fronts):
    for unknown in ("nobody", ""):
        assert shoal("status", "--drain", unknown).failed_with(f"the replicas are: {REPLICA}")
    assert shoal("status", "--drain", REPLICA[:4]).failed_with("admin_key")
    assert shoal("status", "--drain", REPLICA[:4], "--api-key", "admin").status == 0
    assert fronts.backend.drained == [REPLICA]


def test_a_busy_replica_fits_one_line_of_80_columns():
    text = drawn(render(cluster(router=RouterStatus(pid=None, policy="cache-aware"))))
    [row] = [line.split() for line in text.splitlines() if line.startswith("k3j9x0aa")]
    assert row[1:] == ["ready", "████████░░", "750000/1000000", "256", "1024", "-", "123456789"]
    assert "the router is down" in text
    assert "p0q1r2bb is starting: loading" in text


def test_a_failed_check_crosses_grpc_and_is_shown():
    status, failed = cluster(), CheckStatus(name="attention", fault="NaN", replacement="torch")
    status.replicas[0].ranks = [
        RankStatus(pid=1, device="cuda:0", kv_heads=1, checks=[CheckStatus(name="norms"), *faults])
        for faults in ([], [failed])
    ]
    received = cluster_status(ParseDict(status.model_dump(), pb.GetStatusResponse()))
    assert received == status
    text = drawn(render(received))
    assert "k3j9x0aa uses torch, as attention failed its check on rank 1: NaN" in text
    assert "norms" not in text


def test_text_from_the_server_is_neither_markup_nor_control_codes():
    hostile = "[/bold]:smile:\x1b[2J"
    text = drawn(render(cluster(model=hostile, last_death=hostile, pending=hostile)), console())
    assert text.count(r"[/bold]:smile:\x1b[2J") == 3


def test_watching_shows_rates_and_keeps_the_last_reading_while_the_server_is_away():
    watcher = Watcher()
    watcher.render(cluster(generated_tokens=100), now=10)
    assert " 450" in drawn(watcher.render(cluster(generated_tokens=1000), now=12))
    text = drawn(watcher.render(Unavailable("cannot reach it"), now=15))
    assert "k3j9x0aa" in text
    assert "No answer for 3 s: cannot reach it" in text


def test_tiers_and_transfers_cross_grpc_and_are_shown_only_where_there_are_any():
    status = cluster()
    assert "tier" not in drawn(render(status))
    tiers = {"host_blocks": 400, "used_host_blocks": 100, "disk_bytes": 3 << 30, "host_tokens": 7}
    moved = {
        "fetched_tokens": 10**9,
        "fetch_seconds": 0.5,
        "failed_fetches": 2,
        "sent_bytes": 1 << 20,
    }
    status.replicas[0], status.router.moves = status.replicas[0].model_copy(update=tiers | moved), 5
    assert cluster_status(ParseDict(status.model_dump(), pb.GetStatusResponse())) == status
    text = drawn(render(status))
    row = [line.split() for line in text.splitlines() if line.startswith("k3j9x0aa")][1]
    assert " ".join(row[1:]) == "25% 3.0 GiB 7 0 1000000000 1.0 MiB"
    assert "overloaded replicas: 5" in text
    assert "computed instead: 2" in text


def test_prefill_replicas_are_counted_apart_on_the_screen_and_in_the_metrics():
    status = cluster()
    status.replicas.append(ReplicaStatus(id="pre", state="ready", role="prefill"))
    text = drawn(render(status))
    assert "1 of 2 replicas ready" in text
    assert text.index("p0q1r2bb") < text.index("1 of 1 prefill replicas ready") < text.index("pre ")
    owners = {
        each.name: [s.labels["owner"] for s in each.samples] for each in cluster_metrics(status)
    }
    assert owners["shoal_replica_ready"] == ["k3j9x0aa", "p0q1r2bb"]
    assert owners["shoal_prefill_replica_ready"] == ["pre"]
