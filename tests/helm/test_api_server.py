"""The chart against a real Kubernetes API server. No pod runs: there is no kubelet or operator."""

import json
import os
import secrets
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml

from tests.cluster.servers import free_ports, wait_for
from tests.helm.chart import CHART, VALUES, CommandFailed, Manifest, render, run, unavailable
from tests.helm.daemons import daemon

GPUS = ("--set", "config.model=org/model,config.tensor_parallel=4")
CPUS = ("--values", VALUES / "cpu.yaml")
EVERYTHING = ("--values", VALUES / "everything.yaml")
SEVERAL = ("--values", VALUES / "several.yaml", "--set", "config.model=")
TO_ZERO = ("--set", "config.model=org/model,config.replicas=0:2,config.memory_fraction=0.8")
# Their schemas are not at hand, so the server takes any fields in these.
UNCHECKED_KINDS = {
    "RayCluster": "ray.io",
    "PodMonitor": "monitoring.coreos.com",
    "PrometheusRule": "monitoring.coreos.com",
    "HTTPRoute": "gateway.networking.k8s.io",
    "GRPCRoute": "gateway.networking.k8s.io",
}


class Kubernetes:
    def __init__(self, folder, port, token):
        self.folder, self.port = folder, port
        self.certificate = folder / "apiserver.crt"
        server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
        context = {"cluster": "test", "user": "test", "namespace": "llm"}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        (folder / "config").chmod(0o600)
        self._environment = {"KUBECONFIG": str(folder / "config"), "HOME": str(folder)}

    def helm(self, *arguments):
        return run("helm", *arguments, environment=self._environment)

    def kubectl(self, *arguments, stdin=None):
        return run("kubectl", *arguments, stdin=stdin, environment=self._environment)

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "--output=json"))

    def create(self, objects, *flags):
        text = yaml.safe_dump_all(objects)
        return self.kubectl("create", "--validate=strict", "--filename=-", *flags, stdin=text)


def unchecked_definition(kind, group):
    plural = f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved"},
        },
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    definition = os.environ.get("SHOAL_TEST_RAYSERVICE_CRD", "")
    if not Path(definition).is_file():
        unavailable("SHOAL_TEST_RAYSERVICE_CRD is not the path of KubeRay's RayService CRD")
    folder = tmp_path_factory.mktemp("kubernetes")
    client_port, peer_port, port = free_ports(3)
    store, peers = (f"http://127.0.0.1:{number}" for number in (client_port, peer_port))
    token = secrets.token_hex(16)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
    etcd_flags = {
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
    }
    server_flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "secure-port": port,
        "endpoint-reconciler-type": "none",
        "service-cluster-ip-range": "10.0.0.0/24",
        "cert-dir": folder,
        "token-auth-file": "tokens",
        "authorization-mode": "RBAC",
        "service-account-issuer": f"https://127.0.0.1:{port}",
        "service-account-key-file": "accounts.key",
        "service-account-signing-key-file": "accounts.key",
        # They look for objects that a cluster's controllers and administrators would make.
        "disable-admission-plugins": "ServiceAccount,RuntimeClass",
    }
    with (
        daemon("etcd", folder, etcd_flags),
        daemon("kube-apiserver", folder, server_flags) as check,
    ):
        cluster = Kubernetes(folder, port, token)

        def ready():
            check()
            with suppress(CommandFailed):
                return cluster.kubectl("get", "--raw=/readyz")

        wait_for(ready, "the API server")
        cluster.kubectl("create", "--filename", Path(definition).absolute())
        cluster.create(unchecked_definition(*item) for item in UNCHECKED_KINDS.items())
        cluster.kubectl("wait", "crd", "--all", "--for=condition=Established")
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        metadata = {"name": "llm", "labels": labels}
        cluster.create([{"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}])
        yield cluster


@pytest.mark.parametrize("values", [(), GPUS, CPUS, EVERYTHING, TO_ZERO, SEVERAL])
def test_lint(values):
    assert "0 chart(s) failed" in run("helm", "lint", CHART, *values)


def test_the_server_refuses_a_misspelt_field(kubernetes):
    service = render().one("RayService")
    service["spec"]["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplica"] = 1
    with pytest.raises(CommandFailed, match=r"unknown field.*maxReplica"):
        kubernetes.create([service], "--dry-run=server")


@pytest.mark.parametrize("values", [GPUS, CPUS, EVERYTHING, SEVERAL])
def test_objects_are_valid_and_pods_meet_the_restricted_standard(kubernetes, values):
    # The longest name that Helm allows, and one that KubeRay would not take as it is.
    manifest = render(*values, release="70b.".ljust(53, "x"))
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "spec": pod["spec"]}
        | {"metadata": pod["metadata"] | {"name": name}}
        for name, pod in manifest.pods().items()
    ]
    service = {"apiVersion": "v1", "kind": "Service"} | manifest.spec["serveService"]
    objects = [*manifest.objects, *pods, service]
    assert len(kubernetes.create(objects, "--dry-run=server").splitlines()) == len(objects)


def test_install_upgrade_and_roll_back(kubernetes):
    def stored():
        return Manifest(json.dumps(kubernetes.get("rayservice", "chat-shoal")))

    def names():
        kinds = "rayservices,jobs,pvc,pdb,ingresses,networkpolicies,roles"
        return {item["metadata"]["name"] for item in kubernetes.get(kinds)["items"]}

    before = names()
    notes = kubernetes.helm("install", "chat", CHART, *GPUS)
    assert "there is no API key" in notes
    first = stored()
    assert first.container("worker")["resources"]["limits"]["nvidia.com/gpu"] == 4
    # A new model makes a new prefetch Job, since the server lets none be changed.
    for values in (EVERYTHING, (*EVERYTHING, "--set=config.model=org/next"), CPUS, TO_ZERO):
        kubernetes.helm("upgrade", "chat", CHART, *values)
        found, wanted = stored(), render(*values)
        assert found.serve_config == wanted.serve_config
        assert found.container("worker")["resources"] == wanted.container("worker")["resources"]
    kubernetes.helm("rollback", "chat", 1)
    assert stored().spec == first.spec
    kubernetes.helm("uninstall", "chat")
    assert names() - before == {"chat-shoal-cache"}


def test_the_bounds_job_resizes_the_running_cluster_and_not_one_being_replaced(
    kubernetes, tmp_path
):
    for name, image in (("current", "2"), ("outgoing", "1")):  # as KubeRay would make them
        service = render(release="grow", image={"tag": image}).one("RayService")
        metadata = {"name": name, "labels": service["metadata"]["labels"]}
        cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": metadata}
        kubernetes.create([cluster | {"spec": service["spec"]["rayClusterConfig"]}])
    grown = render(release="grow", image={"tag": "2"}, config={"replicas": "2:5", "gateways": 3})
    kubernetes.create(grown.one(kind) for kind in ("ServiceAccount", "Role", "RoleBinding"))
    account = grown.pods()["bounds"]["spec"]["serviceAccountName"]
    (tmp_path / "token").write_text(kubernetes.kubectl("create", "token", account).strip())
    (tmp_path / "namespace").write_text("llm")
    (tmp_path / "ca.crt").write_bytes(kubernetes.certificate.read_bytes())

    _, flag, script, _, *arguments = grown.container("bounds")["command"]
    address = {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(kubernetes.port),
    }
    run(sys.executable, flag, script, tmp_path, *arguments, environment=address)

    def bounds(name):
        groups = kubernetes.get("raycluster", name)["spec"]["workerGroupSpecs"]
        return [(group["minReplicas"], group["maxReplicas"]) for group in groups]

    assert bounds("current") == [(2, 5), (3, 3)]
    assert bounds("outgoing") == [(1, 1), (2, 2)]
