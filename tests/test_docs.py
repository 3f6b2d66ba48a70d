"""The commands, settings, code and names in the README and the docs, held against the product.

test_project.py follows the links, and runs docs/python.md on a real chat model too.
cluster/test_guides.py runs the guides' examples.
"""

import ast
import json
import re
import shlex
from dataclasses import fields
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from typer.main import get_command

from docs.generate import MARKED, WRITERS, regenerated
from shoal.cluster import cli
from shoal.cluster.api.http.routes import ROUTES
from shoal.cluster.cli.serve import read_config
from shoal.cluster.config.model import Config
from shoal.cluster.config.sources import load_config
from shoal.engine.settings import EngineSettings
from shoal.protos import generation_pb2
from tests.cluster.api.backends import EngineBackend
from tests.cluster.api.fronts import Fronts
from tests.helm.chart import program, render, run
from tests.hub_models import DEFAULT_MODEL
from tests.vision_models import picture, save_vision_model

ROOT = Path(__file__).parents[1]
PAGES = {
    str(path.relative_to(ROOT)).removeprefix("docs/"): path.read_text()
    for path in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))
}
FOLDERS = ("engine", "worker", "cluster", "protos")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def blocks(*languages, guides=True):
    return [
        (page, text)
        for page in sorted(PAGES)
        if guides or not page.startswith("guides/")
        for language, text in FENCE.findall(PAGES[page])
        if language in languages
    ]


def quoted():
    """All that stands between single backticks."""
    prose = "\n".join(FENCE.sub("", text) for text in PAGES.values())
    return set(re.findall(r"`([^`\n]+)`", prose))


def commands(name, guides=True):
    """The arguments of each use of a program: in a block, a config's comment or a sentence."""
    scripts = [text for _, text in blocks("sh", "", guides=guides)]
    scripts += [path.read_text().replace("#", "") for path in ROOT.glob("configs/*")]
    scripts += [text for text in quoted() if " --" in text and "[" not in text]
    start = rf"(?:^ *|\$ |\| |\w=\S* +){name} "
    rest = r"((?:'[^']*'|[^'\n&|#>])*)"
    found = re.findall(start + rest, "\n".join(scripts).replace("\\\n", ""), re.MULTILINE)
    assert found
    return [shlex.split(text) for text in sorted(set(found))]


@pytest.mark.parametrize("arguments", commands("shoal"), ids=" ".join)
def test_shoal_takes_the_command(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    for name in filter(re.compile(r"\w+\.(jsonl|csv|yaml)").fullmatch, arguments):
        (tmp_path / name).touch()
    name, *arguments = (argument for argument in arguments if argument != "--help")
    context = get_command(cli._build_app([name])).commands[name].make_context(name, arguments)
    assert not context.args
    if name == "serve":  # its flags are text, which the config model checks
        if not any(argument.startswith("configs/") for argument in arguments):
            monkeypatch.setenv("SHOAL_MODEL", "any")
        read_config(context)


def test_the_chart_takes_the_helm_commands():
    for arguments in commands("helm"):
        if settings := [f"--set={argument}" for argument in arguments if "=" in argument]:
            load_config(Config, flags=render(*settings).args, environ={})


def test_make_targets_and_python_modules_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    text = "\n".join([*quoted(), *(text for _, text in blocks("sh", ""))])
    assert set(re.findall(r"^make ([\w-]+)", text, re.MULTILINE)) <= targets
    assert [name for name in re.findall(r"python -m ([\w.]+)", text) if not find_spec(name)] == []


def test_named_files_exist():
    folders = "|".join((*FOLDERS, "benchmarks", "configs", "examples", "helm", "tests"))
    pattern = rf"(?<=[ `(])(?:{folders})/[\w./-]*(?=[ `)\n])"
    names = {name for text in PAGES.values() for name in re.findall(pattern, text)}
    assert "engine/engine.py" in names
    assert [name for name in names if not (ROOT / name).exists()] == []


@pytest.mark.parametrize(("page", "text"), blocks("yaml"), ids=lambda text: text.split()[0])
def test_yaml_loads_as_what_it_is_for(page, text, tmp_path):
    values = yaml.safe_load(text)
    if "applications" in values:
        from ray.serve.schema import ServeDeploySchema

        schema = ServeDeploySchema.model_validate(values)
        [application] = schema.applications
        names = [application.import_path, *schema.grpc_options.grpc_servicer_functions]
        assert all(callable(resolve_name(name)) for name in names)
        load_config(Config, flags=application.args, environ={})
    elif page in ("deployment.md", "guides/deploy.md"):
        load_config(Config, flags=render(**values).args, environ={})
    else:
        (file := tmp_path / "shoal.yaml").write_text(text)
        config = load_config(Config, file, environ={})
        factories = [*config.logits_processors.values(), *config.stopping_criteria.values()]
        assert all(callable(resolve_name(name)) for name in factories)


@pytest.fixture(scope="module")
def localize(tiny_llama, tmp_path_factory):
    """Points an example at a tiny model, and at both fronts over it."""
    settings = {"dtype": "float32", "threads": 1, "num_blocks": 64, "max_model_len": 1024}
    backend = EngineBackend(EngineSettings(model=tiny_llama, **settings))
    fronts = Fronts(backend, tiny_llama)
    seeing = save_vision_model(tmp_path_factory.mktemp("vision"), "idefics3").folder
    picture(0).save(seeing / "photo.jpg")
    yield (
        lambda text: (
            text.replace("127.0.0.1:8000", f"127.0.0.1:{fronts.port}")
            .replace("127.0.0.1:9000", fronts.address)
            .replace(DEFAULT_MODEL, tiny_llama)
            .replace("HuggingFaceTB/SmolVLM-256M-Instruct", str(seeing))
            .replace("photo.jpg", str(seeing / "photo.jpg"))
        )
    )
    fronts.close()
    backend.engine.close()


@pytest.mark.parametrize("page", sorted({page for page, _ in blocks("python", guides=False)}))
def test_python_runs(page, localize, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(localize("\n".join(text for name, text in blocks("python") if name == page)), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(("name", "end"), [("curl", "data: [DONE]"), ("grpcurl", "finishReason")])
def test_calls_are_answered(name, end, localize):
    program(name)
    for arguments in commands(name, guides=False):
        reply = run(name, *map(localize, arguments), environment={"no_proxy": "127.0.0.1"})
        assert end.lower() in reply.lower().replace("_", "")


def test_the_generated_tables_are_current():
    stale = [page for page, text in PAGES.items() if regenerated(text) != text]
    assert stale == [], "run make generated"
    placed = [found[2] for text in PAGES.values() for found in MARKED.finditer(text)]
    assert sorted(placed) == sorted(WRITERS)


def test_every_route_and_method_is_listed():
    listed = set(re.findall(r"/[\w/{}.]+(?=`)", PAGES["http.md"]))
    assert {route.path for route in ROUTES} <= listed
    methods = generation_pb2.DESCRIPTOR.services_by_name["GenerationService"].methods_by_name
    assert [name for name in methods if f"`{name}`" not in PAGES["grpc.md"]] == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w/-]+\.md)", PAGES["README.md"]))
    assert linked == PAGES.keys() - {"README.md"}


def test_json_parses():
    lines = [line for _, text in blocks("json") for line in text.splitlines()]
    assert all(map(json.loads, lines))


@pytest.mark.parametrize(
    ("command", "summary"),
    [
        ("bench", "shoal.cluster.bench.run:BenchSummary"),
        ("simulate", "shoal.cluster.simulator.run:Summary"),
    ],
)
def test_the_json_keys_are_the_listed_ones(command, summary):
    listed = re.search(rf"^\| `{command}` .*each with (.*)", PAGES["cli.md"], re.MULTILINE)[1]
    keys = set(re.findall(r"`(\w+)`", listed)) - {"workload", "shape"}
    assert keys == {field.name for field in fields(resolve_name(summary))}


def test_the_public_names_are_the_listed_ones():
    table = PAGES["architecture.md"].partition("## What is public")[2]
    rows = re.findall(r"^\| `(shoal\.[\w.]+)` \| (`.*?) \|", table, re.MULTILINE)
    listed = {module: set(re.findall(r"`(\w+)`", names)) for module, names in rows}
    for module, names in listed.items():
        assert all(hasattr(import_module(module), name) for name in names), module

    inits = [path for folder in FOLDERS for path in (ROOT / folder).rglob("__init__.py")]
    packages = [path.parent for path in inits if "__all__" in path.read_text()]
    for name in (".".join(("shoal", *path.relative_to(ROOT).parts)) for path in packages):
        assert set(import_module(name).__all__) == listed[name]

    for _, text in blocks("python"):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("shoal."):
                assert {alias.name for alias in node.names} <= listed[node.module]
