"""The chart with config.models, held against the code that will receive what it renders."""

import json
import re

import pytest
import yaml

from shoal.cluster.config.model import OWN_KEYS, Config
from shoal.cluster.config.sources import load_config
from shoal.cluster.replica.resources import bundles
from shoal.cluster.sharing.planning import line_up, prepared
from shoal.engine.settings import EngineSettings
from tests.helm.chart import CHART, ROOT, VALUES, CommandFailed, render, selects

SEVERAL = yaml.safe_load((VALUES / "several.yaml").read_text())


@pytest.fixture(scope="module")
def several():
    return render(**SEVERAL)


def declared(group):
    flags = group["rayStartParams"]
    custom = json.loads(json.loads(flags.get("resources", '"{}"')))
    return {"CPU": float(flags["num-cpus"]), "GPU": float(flags["num-gpus"])} | custom


def groups_by_model(manifest):
    """The groups whose pods could hold each model's whole replica."""
    found = {}
    for config in load_config(Config, flags=manifest.args, environ={}).each_model():
        [bundle] = bundles(config)
        found[config.names[0]] = [
            group
            for group in manifest.groups.values()
            if all(declared(group).get(name, 0) >= amount for name, amount in bundle.items())
        ]
    return found


def test_each_model_fits_only_the_pods_that_were_made_for_it(several):
    described = {}
    for name, [group] in groups_by_model(several).items():
        pod = group["template"]["spec"]
        [container] = pod["containers"]
        described[name] = (
            (group["minReplicas"], group["maxReplicas"]),
            container["resources"]["limits"].get("nvidia.com/gpu"),
            container["image"].rpartition("-")[2],
            pod.get("nodeSelector"),
        )
    shared = ((1, 1), 1, "cuda", {"pool": "l4"})
    assert described == {
        "chat": ((2, 3), 4, "cuda", {"pool": "h100"}),
        "org/embedder": shared,
        "org/reranker": shared,
        "org/tiny": ((0, 1), None, "cpu", None),
    }
    bounds = json.loads(several.container("bounds")["command"][-1])
    groups = several.spec["rayClusterConfig"]["workerGroupSpecs"]
    assert bounds == {g["groupName"]: [g["minReplicas"], g["maxReplicas"]] for g in groups}


def test_the_builder_sizes_no_model_and_keeps_each_to_its_part(several, monkeypatch):
    monkeypatch.setattr("shoal.cluster.sharing.planning.Survey", None)
    monkeypatch.setattr("shoal.cluster.sharing.planning.with_own_adapter", lambda config: config)
    config = load_config(Config, flags=several.args, environ={})
    lineup = line_up(config, prepared(config.each_model(), lambda each: each), own_gpus=None)
    assert [model.config.memory_fraction for model in lineup.models] == [None, 0.2, 0.3, None]
    assert {model.config.max_running for model in lineup.models} == {64}


def test_a_disruption_budget_covers_one_models_pods(several):
    [budget] = [b for b in several.all("PodDisruptionBudget") if "-m-" in b["metadata"]["name"]]
    chosen = [
        g for g in several.groups.values() if selects(budget["spec"]["selector"], g["template"])
    ]
    assert (chosen, budget["spec"]["minAvailable"]) == (groups_by_model(several)["chat"], 1)


def test_prefetch_is_given_every_model_and_adapter(several):
    given = map(EngineSettings.model_validate_json, several.container("prefetch")["command"][3:])
    assert [(each.model, each.adapters) for each in given] == [
        (entry["model"], entry.get("adapters", {})) for entry in SEVERAL["config"]["models"]
    ]


def test_alerts_and_panels_tell_the_models_apart(several):
    rules = several.one("PrometheusRule")["spec"]["groups"][0]["rules"]
    headings = re.findall(r"^## (\w+)$", (ROOT / "docs" / "runbook.md").read_text(), re.MULTILINE)
    assert list(dict.fromkeys(rule["alert"] for rule in rules)) == headings
    missing = {
        r["labels"]["model"]: r["expr"] for r in rules if r["alert"] == "ShoalReplicasMissing"
    }
    assert missing["chat"].endswith('model="chat"}) < 2')
    assert missing["org/tiny"].endswith('model="org/tiny"}) < 0')
    [dashboard] = map(json.loads, several.one("ConfigMap")["data"].values())
    assert dashboard["templating"]["list"][-1]["name"] == "model"
    assert 'model=~"$model"' in dashboard["panels"][0]["targets"][0]["expr"]


@pytest.mark.parametrize(
    ("change", "replaces_pods"),
    [({"revision": "v2"}, True), ({"replicas": "0:9"}, False), ({"max_running": 8}, False)],
)
def test_only_another_model_starts_a_new_cluster(change, replaces_pods):
    def checksum(**entry):
        models = ["org/a", {"model": "org/b"} | entry]
        return render(config={"models": models}).one("RayService")["metadata"]["labels"][
            "shoal/pods"
        ]

    assert (checksum() != checksum(**change)) == replaces_pods


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"config": {"models": ["a"], "model": "b"}}, "config.model belongs to one model"),
        (
            {"config": {"models": ["a", {"model": "b", "served_model_name": "x, a"}]}},
            'answer to "a"',
        ),
        ({"config": {"models": ["a", {"model": "b", "adapters": {"a": "c"}}]}}, 'answer to "a"'),
        ({"config": {"models": [{"dtype": "float32"}]}}, "config.models[0].model"),
        ({"config": {"models": [{"model": "a", "port": 8001}]}}, "port"),
        ({"config": {"models": [{"model": "a", "replicas": "3:2"}]}}, "replicas is 3:2"),
        ({"config": {"models": ["a"]}, "workerOverrides": {"b": {}}}, "none of shared-gpu, a"),
    ],
)
def test_mistakes_are_named(values, complaint):
    with pytest.raises(CommandFailed, match=re.escape(complaint)):
        render(**values)


def test_the_chart_knows_the_keys_that_belong_to_one_model():
    listed = " ".join(f'"{key}"' for key in OWN_KEYS)
    assert listed in (CHART / "templates" / "_checks.tpl").read_text()


def test_null_in_an_entry_undoes_the_top_level():
    top = {"quantization": "int8", "tensor_parallel": 4, "ranks_per_node": 2}
    entries = ["a", {"model": "b", "quantization": None, "ranks_per_node": None}]
    args = render(config=top | {"models": entries}).args
    configs = load_config(Config, flags=args, environ={}).each_model()
    assert [(c.quantization, c.ranks_per_node) for c in configs] == [("int8", 2), (None, 4)]
