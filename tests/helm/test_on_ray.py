"""The rendered Serve config, environment, probes and monitoring against a real Ray."""

import json
import re
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import httpx
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from shoal.cluster.client import Client
from shoal.engine.errors import Unauthenticated
from tests.cluster.servers import Endpoints, free_ports, listeners, wait_for
from tests.helm.chart import CHART, program, render, run
from tests.helm.daemons import daemon
from tests.helm.local_ray import METERED_KEY, SECRETS, LocalRay
from tests.renewable import Renewable

pytestmark = pytest.mark.ray

KEYS = SECRETS["keys"]
PODS = ("gateway-0", "gateway-1", "worker-0", "worker-1")


def bearer(key):
    return {"authorization": f"Bearer {KEYS[key]}"}


@pytest.fixture(scope="module")
def releases(request, tmp_path_factory):
    program("helm")
    model = request.getfixturevalue("tiny_llama")
    with closing(Renewable(lambda: install(model, tmp_path_factory.mktemp("pods")))) as releases:
        yield releases


@pytest.fixture
def release(releases):
    return releases.get()


@contextmanager
def install(model, folder):
    """Two gateway pods, and one replica whose two ranks span two worker pods."""
    ports = Endpoints()
    config = {
        "model": model,
        "device": "cpu",
        "dtype": "float32",
        "tensor_parallel": 2,
        "ranks_per_node": 1,
        "num_blocks": 128,
        "tenants": {"metered": {"tokens_per_minute": 600}},
        "host": "127.0.0.1",
        "port": ports.port,
        "grpc_port": ports.grpc_port,
    }
    values = {
        "config": config,
        "secrets": {
            name: {"name": "keys"} for name in ("apiKey", "tenants", "adminKey", "metricsKey")
        },
        "modelCache": {"existingClaim": "cache", "prefetch": {"enabled": True}},
        "monitoring": {name: {"enabled": True} for name in ("podMonitor", "alerts", "dashboard")},
        "env": [{"name": "GLOO_SOCKET_IFNAME", "value": "lo"}],
    }
    manifest = render(**values)
    with LocalRay(manifest, folder) as ray, ports.http:
        ray.start_head()
        ray.deploy(manifest.serve_config)  # KubeRay waits for the head alone
        for pod in PODS:
            ray.start_node(pod)
        ready_before_load = [pod for pod in PODS if ray.probe(pod, "readinessProbe")]

        def running():
            application = ray.application()
            assert application["status"] != "DEPLOY_FAILED", application
            return application["status"] == "RUNNING" and ports.healthy()

        wait_for(running, "the application", timeout_s=400)
        assert all(ray.probe(pod, "readinessProbe") for pod in PODS[:2])
        ports.http.headers.update(bearer("api-key"))
        ports.client = lambda: Client(ports.grpc_address, api_key=KEYS["api-key"])
        yield SimpleNamespace(
            ray=ray, ports=ports, manifest=manifest, values=values, early=ready_before_load
        )


def samples(release):
    reply = release.ports.http.get("/metrics", headers=bearer("metrics-key")).raise_for_status()
    families = text_string_to_metric_families(reply.text)
    return [sample for family in families for sample in family.samples]


def test_both_protocols_answer_alike_streamed_or_not(release):
    options = {"max_new_tokens": 8, "ignore_eos": True}
    body = {"prompt": [1, 70], "temperature": 0, "return_token_ids": True} | options
    reply = release.ports.http.post("/v1/completions", json=body).raise_for_status()
    tokens = reply.json()["choices"][0]["token_ids"]
    assert len(tokens) == 8
    with release.ports.client() as client:
        assert list(client.generate([1, 70], **options).choices[0].token_ids) == tokens
        deltas = [choice for chunk in client.stream([1, 70], **options) for choice in chunk.choices]
    assert [token for delta in deltas for token in delta.token_ids] == tokens


def test_the_request_log_reaches_the_output_of_a_gateway_pod(release):
    headers = {"x-request-id": "find-me"}
    release.ports.http.post(
        "/v1/completions", json={"prompt": "Hi", "max_tokens": 1}, headers=headers
    )
    logs = [release.ray.nodes[pod].folder / "keeper.log" for pod in PODS[:2]]
    wait_for(lambda: any("find-me" in log.read_text() for log in logs), "the line", 30)


def test_rays_own_processes_keep_out_of_the_pods_logs(release):
    for pod in PODS:
        log = (release.ray.nodes[pod].folder / "keeper.log").read_text()
        notices = re.findall(r"^\[\S+ \S+ I \d+.*", log, re.MULTILINE)

        assert [line for line in notices if "Set ray log level" not in line] == []


def test_probes_pass_and_readiness_waits_for_the_model(release):
    assert release.early == []
    for pod in ("head", *PODS):
        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            assert release.ray.probe(pod, kind), (pod, kind)


def test_each_part_runs_in_a_pod_of_its_own_kind(release):
    def pod_of(pid):
        pods = ("head", *PODS)
        return next(pod for pod in pods if psutil.Process(pid) in release.ray.processes(pod))

    status = release.ports.status()
    gateways = release.ray.application()["deployments"]["gateway"]["replicas"]
    assert sorted(pod_of(gateway["pid"]) for gateway in gateways) == ["gateway-0", "gateway-1"]
    assert sorted(pod_of(rank.pid) for rank in status.replicas[0].ranks) == ["worker-0", "worker-1"]
    # On a worker pod it would keep the autoscaler from releasing the GPUs.
    assert pod_of(status.router.pid).startswith("gateway")


def test_keys_come_from_the_environment_and_are_not_in_the_serve_config(release):
    body = {"prompt": "Hi", "max_tokens": 1}
    for headers in ({"authorization": ""}, bearer("metrics-key")):
        reply = release.ports.http.post("/v1/completions", json=body, headers=headers)
        assert reply.status_code == 401
    with Client(release.ports.grpc_address) as client, pytest.raises(Unauthenticated):
        client.generate("Hi", max_new_tokens=1)
    shown = json.dumps(release.ray.application())
    assert not any(key in shown for key in KEYS.values())


def test_a_tenants_limit_counts_what_it_spends_at_either_gateway(release):
    """Each gateway alone would let it spend the whole."""

    def spent():
        found = [s for s in samples(release) if s.name == "shoal_tenant_tokens_total"]
        return [sample.value for sample in found if sample.labels["tenant"] == "metered"]

    def status(prompt):
        headers = {"authorization": f"Bearer {METERED_KEY}", "connection": "close"}
        body = {"prompt": prompt, "max_tokens": 1}
        return release.ports.http.post("/v1/completions", json=body, headers=headers).status_code

    wait_for(lambda: len(spent()) == 2, "both gateways' series")
    assert status([5] * 1500) == 200
    wait_for(lambda: {status([5]) for _ in range(12)} == {429}, "both to refuse it", 30)
    assert min(spent()) < 590


def test_the_scripts_of_helm_test_and_prefetch_succeed(release):
    smoke = release.manifest.container("test")["command"]
    done = release.ray.run(
        "test", ["127.0.0.1" if part == "chat-shoal" else part for part in smoke]
    )
    assert re.fullmatch(r"HTTP: .*\ngRPC: .*\n", done.stdout), done.stderr
    done = release.ray.run("prefetch", release.manifest.container("prefetch")["command"])
    assert done.stdout.strip() == release.manifest.args["model"], done.stderr


def test_the_calls_in_the_notes_work(release):
    program("curl")
    flags = ("--values", "-", "--dry-run=client", "--output", "json")
    answer = run("helm", "install", "chat", CHART, *flags, stdin=json.dumps(release.values))
    lines = map(str.strip, json.loads(answer)["info"]["notes"].splitlines())
    curl, generate, status = (line for line in lines if line.startswith(("curl ", "shoal ")))
    replies = [release.ray.run("test", ["sh", "-c", line]) for line in (curl, generate, status)]
    assert [reply.returncode for reply in replies] == [0, 0, 0], replies
    assert json.loads(replies[0].stdout)["usage"]["completion_tokens"] > 0


def test_nothing_needs_a_writable_home_or_listens_beyond_loopback(release):
    assert [path.name for path in release.ray.home.iterdir()] == ["ray_bootstrap_config.yaml"]
    processes = [process for pod in ("head", *PODS) for process in release.ray.processes(pod)]
    hosts = {address.ip for _, address in listeners(processes)}
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def monitoring_queries(manifest):
    [text] = manifest.one("ConfigMap")["data"].values()
    panels = json.loads(text)["panels"]
    rules = manifest.one("PrometheusRule")["spec"]["groups"][0]["rules"]
    in_panels = [target["expr"] for panel in panels for target in panel["targets"]]
    return in_panels, [rule["expr"] for rule in rules]


def test_dashboard_and_alerts_name_only_exported_metrics(release):
    release.ports.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2})
    in_panels, in_rules = monitoring_queries(release.manifest)
    named = set(re.findall(r"shoal_\w+", " ".join(in_panels + in_rules)))
    assert len(named) > 15
    named.remove("shoal_prefill_replica_ready")  # this release has none
    wait_for(lambda: named <= {sample.name for sample in samples(release)}, str(named), 30)


def test_prometheus_evaluates_every_panel_and_alert(release, tmp_path):
    [endpoint] = release.manifest.one("PodMonitor")["spec"]["podMetricsEndpoints"]
    secret = endpoint["authorization"]["credentials"]
    scrape = {
        "job_name": "llm/chat-shoal",  # as the operator names a PodMonitor's
        "metrics_path": endpoint["path"],
        "authorization": {"credentials": SECRETS[secret["name"]][secret["key"]]},
        "static_configs": [{"targets": [f"127.0.0.1:{release.ports.port}"]}],
    }
    intervals = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    config = {"global": intervals, "rule_files": ["rules.yaml"], "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    (tmp_path / "rules.yaml").write_text(json.dumps(release.manifest.one("PrometheusRule")["spec"]))
    address = f"127.0.0.1:{free_ports(1)[0]}"
    in_panels, in_rules = monitoring_queries(release.manifest)
    release.ports.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2})

    with (
        daemon("prometheus", tmp_path, {"web.listen-address": address}) as check,
        httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False) as api,
    ):

        def query(text):
            text = text.replace("$job", scrape["job_name"]).replace("$__rate_interval", "1m")
            reply = api.get("/query", params={"query": text})
            return [] if reply.status_code == 503 else reply.json()["data"]["result"]

        def every_panel_has_data():
            check()
            with suppress(httpx.TransportError):
                return all(map(query, in_panels))

        wait_for(every_panel_has_data, "data in every panel")
        assert [result["value"][1] for result in query("sum(shoal_replica_ready)")] == ["1"]
        # A busy test machine may well be slow.
        assert [rule for rule in in_rules if query(rule) and "first_token" not in rule] == []
        [group] = api.get("/rules").json()["data"]["groups"]
        assert {rule["health"] for rule in group["rules"]} == {"ok"}


def test_a_drained_worker_pod_gives_its_replica_up_and_gateways_stay_ready(releases, request):
    """`ray start` asks for this drain on SIGTERM."""
    request.addfinalizer(releases.close)
    release = releases.get()
    node = release.ports.status().replicas[0].ranks[0].node
    seconds = release.ray.environment("worker-0")["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"]
    flags = (f"--node-id={node}", f"--deadline-remaining-seconds={seconds}")
    reason = ("--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=test")
    done = release.ray.run("head", ["ray", "drain-node", *flags, *reason])
    assert done.returncode == 0, done.stderr
    wait_for(
        lambda: not any(release.ray.probe(pod, "readinessProbe") for pod in PODS[2:]),
        "the worker pods to turn unready",
    )
    assert release.ports.status().last_death is None
    assert all(release.ray.probe(pod, "readinessProbe") for pod in PODS[:2])
    assert not any(replica.state == "ready" for replica in release.ports.status().replicas)
