"""Renders the chart, and finds things in what it renders."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[2]
CHART = ROOT / "helm" / "shoal"
VALUES = Path(__file__).parent / "values"


def unavailable(reason):
    """CI must run every test."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def program(name):
    return shutil.which(name) or unavailable(f"{name} is not on PATH (conda-forge has it)")


class CommandFailed(Exception):
    pass


def run(name, *arguments, stdin=None, environment=None, timeout_s=300):
    done = subprocess.run(
        [program(name), *map(str, arguments)],
        input=stdin,
        env=os.environ | (environment or {}),
        capture_output=True,
        text=True,
        timeout=timeout_s,
    )
    if done.returncode:
        raise CommandFailed(done.stdout + done.stderr)
    return done.stdout


def render(*flags, release="chat", **values):
    """`values` go first, so that `flags` may override them."""
    config = values.get("config", {})
    values["config"] = ({} if "models" in config else {"model": "org/model"}) | config
    arguments = ("template", release, CHART, "--namespace", "llm", "--values", "-", *flags)
    return Manifest(run("helm", *arguments, stdin=json.dumps(values)))


class Manifest:
    def __init__(self, text):
        self.text = text
        self.objects = [item for item in yaml.safe_load_all(text) if item]
        self.spec = self.one("RayService")["spec"]
        self.serve_config = yaml.safe_load(self.spec["serveConfigV2"])
        self.args = self.serve_config["applications"][0]["args"]
        cluster = self.spec["rayClusterConfig"]
        self.groups = {"head": cluster["headGroupSpec"]}
        self.groups |= {group["groupName"]: group for group in cluster["workerGroupSpecs"]}

    def all(self, kind):
        return [item for item in self.objects if item["kind"] == kind]

    def one(self, kind):
        [item] = self.all(kind)
        return item

    def pods(self):
        """Every pod template, by the name of its container."""
        templates = [group["template"] for group in self.groups.values()]
        templates += [job["spec"]["template"] for job in self.all("Job")] + self.all("Pod")
        return {template["spec"]["containers"][0]["name"]: template for template in templates}

    def container(self, name):
        return self.pods()[name]["spec"]["containers"][0]

    def environment(self, name, secrets=None):
        """`secrets` maps a Secret's name to its data."""

        def value(entry):
            if "value" in entry:
                return entry["value"]
            reference = entry["valueFrom"]["secretKeyRef"]
            return secrets[reference["name"]][reference["key"]]

        return {entry["name"]: value(entry) for entry in self.container(name)["env"]}


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    expressions = selector.get("matchExpressions", [])
    assert all(expression["operator"] == "Exists" for expression in expressions)
    has_keys = all(expression["key"] in labels for expression in expressions)
    return has_keys and selector.get("matchLabels", {}).items() <= labels.items()
