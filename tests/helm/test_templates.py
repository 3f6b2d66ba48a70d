"""What the chart renders, held against the code that will receive it."""

import json
import re
import runpy
import tomllib

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve.schema import ServeDeploySchema

from shoal.cluster.api.model import read_generation_defaults
from shoal.cluster.app import GRPC_SERVICER_FUNCTIONS
from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import load_config
from shoal.cluster.replica.resources import bundles
from tests.helm.chart import CHART, ROOT, VALUES, CommandFailed, render, run, selects

EXAMPLES = sorted((ROOT / "configs").iterdir())


@pytest.fixture(scope="module")
def everything():
    return render("--values", VALUES / "everything.yaml")


def config_of(manifest):
    ServeDeploySchema.model_validate(manifest.serve_config)
    return load_config(Config, flags=manifest.args, environ={})


def test_the_schema_is_up_to_date():
    wanted = runpy.run_path(str(ROOT / "helm" / "update_schema.py"))["values_schema"]()
    found = json.loads((CHART / "values.schema.json").read_text())
    assert found == wanted, "run: python helm/update_schema.py"
    assert found["properties"]["config"]["properties"].keys() == Config.model_fields.keys()


def test_versions_agree_with_the_package():
    chart = yaml.safe_load((CHART / "Chart.yaml").read_text())
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert chart["appVersion"] == project["version"]
    ray = chart["annotations"]["shoal/ray-version"].rpartition(".")[0]
    assert any(line.startswith(f"ray[serve]>={ray}") for line in project["dependencies"])


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_loads(path):
    config = load_config(Config, path, environ={})
    read_generation_defaults(config.generation_defaults)
    assert config.model_fields_set == {"model", *yaml.safe_load(path.read_text())}


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_example_means_the_same_to_the_chart(path):
    config = load_config(Config, path, environ={})
    through_chart = config_of(render(config={"model": ""} | yaml.safe_load(path.read_text())))
    for own, theirs in zip(config.each_model(), through_chart.each_model(), strict=True):
        for key in own.model_fields_set:
            assert getattr(theirs, key) == getattr(own, key)


def test_defaults_agree_with_the_config_model():
    keys = ("port", "grpc_port", "drain_timeout_s", "tensor_parallel", "replicas")
    spelt_out = render(config={key: Config.model_fields[key].default for key in keys})
    default = render()
    assert spelt_out.spec["rayClusterConfig"] == default.spec["rayClusterConfig"]
    ingress = {"enabled": True, "className": "nginx", "http": {"host": "chat.example.com"}}
    annotations = render(ingress=ingress).one("Ingress")["metadata"]["annotations"]
    assert str(config_of(default).limits.max_body_size) in annotations.values()
    functions = render(config={"ingress": "proxy"}).serve_config["grpc_options"][
        "grpc_servicer_functions"
    ]
    assert functions == list(GRPC_SERVICER_FUNCTIONS)


def test_gateways_listen_themselves_unless_told_otherwise():
    direct, proxied = render(), render(config={"ingress": "proxy"})
    assert (config_of(direct).ingress, config_of(direct).host) == ("direct", "0.0.0.0")
    assert direct.serve_config["proxy_location"] == "Disabled"
    assert direct.serve_config["applications"][0]["route_prefix"] is None
    assert config_of(proxied).ingress == "proxy"
    assert proxied.serve_config["applications"][0]["route_prefix"] == "/"


def test_tenants_take_their_keys_from_a_secret_and_their_limits_from_the_values():
    manifest = render(config={"tenants": {"a": {"weight": 2}}}, secrets={"tenants": {"name": "s"}})
    environ = manifest.environment("gateway", {"s": {"tenants": '{"a": {"api_key": ["k"]}}'}})
    tenant = load_config(Config, flags=manifest.args, environ=environ).tenants["a"]
    assert (tenant.api_key, tenant.weight) == (["k"], 2)


def test_values_given_with_set_keep_their_meaning():
    settings = (
        "memory_fraction=0.85,replicas=1:4,kv_memory=8GiB,num_blocks=2000000,drain_timeout_s=0",
        "autoscaling.target_utilization=0.5,served_model_name=chat,prefix_caching=false",
        "generation_defaults.temperature=0.7,generation_defaults.stop=1.5,device=auto",
        "hf_overrides.rope_scaling.factor=2.5,hf_overrides.hidden_act=gelu,tokenizer=org/name@v1",
    )
    config = config_of(render(*(f"--set=config.{item}" for item in ",".join(settings).split(","))))
    assert (config.memory_fraction, config.autoscaling.target_utilization) == (0.85, 0.5)
    assert (config.replicas, config.kv_memory, config.num_blocks) == ("1:4", 8 * 2**30, 2_000_000)
    assert (config.served_model_name, config.prefix_caching) == (["chat"], False)
    assert (config.drain_timeout_s, config.device) == (0, "cuda")
    assert config.generation_defaults == {"temperature": 0.7, "stop": "1.5"}
    assert config.hf_overrides == {"rope_scaling": {"factor": 2.5}, "hidden_act": "gelu"}
    assert config.tokenizer == "org/name@v1"


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("config.model=", "set config.model"),
        ("config.tensor_paralel=2", "tensor_paralel"),
        ("config.tensor_parallel=0", "tensor_parallel"),
        ("config.autoscaling.target_utilisation=0.5", "target_utilisation"),
        ("config.generation_defaults.temprature=1", "temprature"),
        ("config.memory_fraction=1.5", "memory_fraction"),
        ("config.block_size=24", "block_size"),
        ("config.kv_memory=lots", "kv_memory"),
        ("config.replicas=4:2", "config.replicas is 4:2"),
        ("config.replicas=0:0", "config.replicas is 0:0"),
        ("config.port=9000", "must differ"),
        ("config.grpc_port=10002", "10001 to 19999"),
        ("config.rank_resources.GPU=2", "each rank gets one"),
        ("env[0].name=SHOAL_TENSOR_PARALLEL,env[0].value=two", "set config.tensor_parallel"),
        ("env[0].name=NCCL_P2P_DISABLE,env[0].value=1", "want string"),
        ("head.resources.requests.memory=8Gi", "requests 8Gi of memory, above its limit of 4Gi"),
        ("gateway.resources.limits.cpu=500m", "gateway.resources requests 1 of cpu"),
        (r"worker.resources.limits.nvidia\.com/gpu=4", "set config.tensor_parallel"),
        ("config.api_key=hunter2", "secrets.apiKey.name"),
        ("config.admin_key={a,b}", "secrets.adminKey.name"),
        ("config.tls_cert=cert.pem", "end TLS at"),
        ("config.tenants.a.api_key={hunter2}", "secrets.tenants.name"),
        ("config.tenants.a.weight=2", "have no keys"),
        ("worker.nodeSelecter.pool=gpu", "nodeSelecter"),
        ("worker.resources.limit.cpu=1", "limit"),
        ("upgrade.strategy=Rolling", "strategy"),
        ("ingress.enabled=true", "needs a host"),
        ("gatewayApi.enabled=true", "needs parentRefs"),
        ("gcsFaultTolerance.enabled=true", "needs redisAddress"),
        ("modelCache.prefetch.enabled=true", "needs a claim"),
        ("monitoring.alerts.enabled=true", "podMonitor.enabled"),
        ("monitoring.podMonitor.enabled=true,secrets.apiKey.name=keys", "metricsKey"),
    ],
)
def test_mistakes_are_named(setting, complaint):
    with pytest.raises(CommandFailed, match=re.escape(complaint)) as caught:
        render("--set", setting)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("config", "ranks_per_pod", "pods"),
    [
        ({}, 1, (1, 1)),
        ({"tensor_parallel": 4, "replicas": "1:3"}, 4, (1, 3)),
        ({"tensor_parallel": 16, "replicas": "0:3"}, 8, (0, 6)),
        ({"tensor_parallel": 12}, 6, (2, 2)),
        ({"tensor_parallel": 8, "pipeline_parallel": 3, "pipeline_layers": [2, 3, 3]}, 8, (3, 3)),
        ({"tensor_parallel": 4, "pipeline_parallel": 3}, 8, (2, 2)),
        ({"tensor_parallel": 4, "ranks_per_node": 1, "replicas": 2}, 1, (8, 8)),
        ({"tensor_parallel": 2, "ranks_per_node": 8}, 2, (1, 1)),
        ({"tensor_parallel": 3, "device": "cpu", "replicas": 2}, 3, (2, 2)),
        ({"tensor_parallel": 2, "device": "cpu", "rank_resources": {"disk": 1}}, 2, (1, 1)),
    ],
)
def test_a_worker_pod_fits_exactly_one_bundle_of_a_replica(config, ranks_per_pod, pods):
    manifest = render(config=config)
    gpus = config.get("device") != "cpu"
    limits = manifest.container("worker")["resources"]["limits"]
    assert limits.get("nvidia.com/gpu") == (ranks_per_pod if gpus else None)
    assert manifest.container("worker")["image"].endswith("-cuda" if gpus else "-cpu")

    # As Ray's own autoscaler reads the cluster.
    cluster = {"metadata": {"name": "c", "namespace": "n"}}
    cluster["spec"] = manifest.spec["rayClusterConfig"]
    node_types = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    settings = config_of(manifest)
    wanted = bundles(settings)
    room = {
        group: min(int(node["resources"].get(name, 0) / need) for name, need in wanted[0].items())
        for group, node in node_types.items()
    }
    assert room == {"headgroup": 0, "gateway": 0, "worker": 1}
    assert (node_types["worker"]["min_workers"], node_types["worker"]["max_workers"]) == pods
    assert pods[1] == len(wanted) * settings.max_replicas


def test_sizes_and_numbers_mean_what_they_say():
    manifest = render(
        config={"tensor_parallel": 2, "limits": {"max_body_size": "1.5 mib"}},
        image={"tag": 20250101},
        head={"resources": {"requests": {"memory": "4200M"}, "limits": {"cpu": "1000m"}}},
        worker={"resources": {"limits": {"nvidia.com/gpu": "2"}}},
        ingress={"enabled": True, "className": "nginx", "http": {"host": "chat.example.com"}},
    )
    assert manifest.container("worker")["image"] == "shoal:20250101"
    annotations = manifest.one("Ingress")["metadata"]["annotations"]
    body_size = annotations["nginx.ingress.kubernetes.io/proxy-body-size"]
    assert body_size == str(config_of(manifest).limits.max_body_size)


def test_one_replica_has_no_disruption_budget_even_if_it_spans_pods():
    budget = render(config={"tensor_parallel": 16}).one("PodDisruptionBudget")
    assert budget["metadata"]["name"] == "chat-shoal-gateway"


@pytest.mark.parametrize("config", [{}, {"port": 8100}, {"port": 8100, "grpc_port": 8000}])
def test_kuberay_adds_no_dead_port_to_the_service(config):
    """It adds `serve` on 8000, unless the head declares that number."""
    ports = render(config=config).container("head")["ports"]
    assert [port["containerPort"] for port in ports].count(8000) == 1


def test_the_notes_warn_of_a_cache_that_only_one_node_can_mount():
    def notes(mode):
        values = (
            f"modelCache.persistence.enabled=true,modelCache.persistence.accessModes={{{mode}}}"
        )
        flags = ("--dry-run=client", "--output=json", f"--set=config.model=org/model,{values}")
        return json.loads(run("helm", "install", "chat", CHART, *flags))["info"]["notes"]

    assert "on a second node" in notes("ReadWriteOnce")
    assert "on a second node" not in notes("ReadWriteMany")


def test_the_ranks_of_a_pod_share_real_memory():
    manifest = render(config={"tensor_parallel": 2})
    mounts = {m["mountPath"]: m["name"] for m in manifest.container("worker")["volumeMounts"]}
    volumes = {v["name"]: v for v in manifest.groups["worker"]["template"]["spec"]["volumes"]}
    assert volumes[mounts["/dev/shm"]]["emptyDir"]["medium"] == "Memory"


def test_grace_periods_outlast_the_drain(everything):
    secrets = {"hub": {"token": ""}, "keys": dict.fromkeys(["api-key", "admin-key", "metrics-key"])}
    for role, group in everything.groups.items():
        node_s = int(everything.environment(role, secrets)["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"])
        assert 300 + 10 < node_s < group["template"]["spec"]["terminationGracePeriodSeconds"]
    assert everything.spec["rayClusterDeletionDelaySeconds"] > 300


@pytest.mark.parametrize(
    ("setting", "replaces_pods"),
    [
        ("config.max_running=8", False),
        ("config.replicas=1:4,config.gateways=3", False),
        ("monitoring.podMonitor.enabled=true,service.type=NodePort", False),
        ("config.model=org/next", True),
        ("config.drain_timeout_s=5", True),
        ("config.ingress=proxy", True),
        ("worker.tolerations[0].operator=Exists", True),
    ],
)
def test_which_values_start_a_new_cluster(setting, replaces_pods):
    def identity(manifest):
        for group in manifest.groups.values():  # KubeRay's hash leaves these out
            group["template"]["spec"].pop("tolerations", None)
            for count in ("replicas", "minReplicas", "maxReplicas"):
                group.pop(count, None)
        label = manifest.one("RayService")["metadata"]["labels"]["shoal/pods"]
        return manifest.spec["rayClusterConfig"], label

    pairs = zip(identity(render()), identity(render("--set", setting)), strict=True)
    assert [before != after for before, after in pairs] == [replaces_pods] * 2


def test_selectors_choose_the_right_pods(everything):
    def chosen(selector):
        return {name for name, pod in everything.pods().items() if selects(selector, pod)}

    policy = everything.one("NetworkPolicy")["spec"]
    inside, clients, operator = policy["ingress"]
    assert chosen(policy["podSelector"]) == {"head", "gateway", "worker"}
    assert chosen(inside["from"][0]["podSelector"]) == {"head", "gateway", "worker"}
    assert (clients["ports"], operator["ports"]) == (
        [{"port": "serve"}, {"port": "serve-http"}, {"port": "serve-grpc"}],
        [{"port": 8265}],
    )
    assert "test" in chosen(clients["from"][-1]["podSelector"])
    assert chosen(everything.one("PodMonitor")["spec"]["selector"]) == {"gateway"}
    budgets = [item["spec"] for item in everything.all("PodDisruptionBudget")]
    found = [(chosen(budget["selector"]), budget["minAvailable"]) for budget in budgets]
    assert found == [({"gateway"}, 2), ({"worker"}, 3)]
    for pod in everything.pods().values():
        assert "app.kubernetes.io/name" not in pod["metadata"]["labels"]
        assert pod["spec"]["enableServiceLinks"] is False


def test_only_gateway_pods_are_behind_the_service(everything):
    def ports(role):
        return {port["name"]: port["containerPort"] for port in everything.container(role)["ports"]}

    service = everything.spec["serveService"]["spec"]["ports"]
    for port in service:
        assert ports("head")[port["name"]] == port["port"] == ports("gateway")[port["targetPort"]]
        assert port["targetPort"] not in ports("worker")
    assert "serve" not in ports("head")
    assert everything.spec["excludeHeadPodFromServeSvc"]
    paths = [item["spec"]["rules"][0]["http"]["paths"][0] for item in everything.all("Ingress")]
    names = {path["backend"]["service"]["port"]["name"] for path in paths}
    assert names == {port["name"] for port in service}


def test_secrets_reach_only_the_pods_that_need_them(everything):
    keys = {"SHOAL_API_KEY", "SHOAL_ADMIN_KEY", "SHOAL_METRICS_KEY"}
    found = {
        name: {entry["name"] for entry in everything.container(name)["env"] if "valueFrom" in entry}
        for name in everything.pods()
    }
    assert found == {
        "head": keys,
        "gateway": keys | {"HF_TOKEN"},
        "worker": keys | {"HF_TOKEN"},
        "prefetch": {"HF_TOKEN"},
        "test": {"SHOAL_API_KEY"},
        "bounds": set(),
    }
    assert "key" not in everything.spec["serveConfigV2"].lower()


def test_names_suit_kuberay_and_stay_apart():
    releases = ["chat", "shoal", "7", "a.b", "a-b", "x" * 52 + "a", "x" * 52 + "b"]
    names = [render(release=name).one("RayService")["metadata"]["name"] for name in releases]
    assert names[:3] == ["chat-shoal", "shoal", "shoal-7"]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z][-a-z0-9]{0,45}[a-z0-9]", name) for name in names)


def test_every_alert_has_a_section_in_the_runbook(everything):
    rules = everything.one("PrometheusRule")["spec"]["groups"][0]["rules"]
    headings = re.findall(r"^## (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE)
    assert [rule["alert"] for rule in rules] == [h for h in headings if h != "ShoalModelFailed"]
    assert rules[0]["annotations"]["runbook_url"] == "https://example.com/runbook#shoaldown"
