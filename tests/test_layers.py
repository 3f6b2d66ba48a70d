"""Imports run one way, and a name means one thing. Late imports and those for types count too."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FORBIDDEN = {
    "shoal.engine": ("shoal.worker", "shoal.cluster", "shoal.protos", "ray"),
    "shoal.engine.cache": ("torch", "shoal.engine.decoding", "shoal.engine.sampling"),
    "shoal.engine.scheduling": ("torch", "shoal.engine.decoding", "shoal.engine.sampling"),
    "shoal.worker": ("shoal.cluster", "shoal.protos", "ray"),
    "shoal.worker.formats": ("shoal.worker.kernels", "shoal.worker.models"),
    "shoal.worker.kernels": ("shoal.worker.models", "shoal.worker.ranks"),
    "shoal.worker.models": ("shoal.worker.ranks", "shoal.worker.llm"),
    "shoal.worker.models.families": ("torch", "shoal.worker.kernels", "shoal.worker.collectives"),
    "shoal.worker.devices": ("shoal.worker.ranks", "shoal.worker.llm"),
    "shoal.protos": ("shoal.engine", "shoal.worker", "shoal.cluster", "ray", "torch"),
    "shoal.cluster.api": ("ray", "torch", "shoal.cluster.gateway"),
    "shoal.cluster.gateway.backend": ("ray",),
    "shoal.cluster.server": ("shoal.cluster.cli",),
}


def module_name(path):
    return ".".join(("shoal", *path.relative_to(ROOT).with_suffix("").parts)).removesuffix(
        ".__init__"
    )


TREES = {
    module_name(path): ast.parse(path.read_text())
    for folder in ("engine", "worker", "cluster", "protos")
    for path in (ROOT / folder).rglob("*.py")
}


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (name if name in TREES else node.module for name in names)


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


@pytest.mark.parametrize("package", FORBIDDEN)
def test_a_layer_imports_nothing_above_it(package):
    members = [name for name in TREES if is_within(name, package)]
    assert members
    assert not [
        (name, imported)
        for name in members
        for imported in imports(TREES[name])
        if any(is_within(imported, above) for above in FORBIDDEN[package])
    ]


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: TREES.keys() & imports(tree) for name, tree in TREES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(TREES)


def test_no_two_public_classes_share_a_name():
    classes = [
        node for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    ]
    counts = Counter(node.name for node in classes if not node.name.startswith("_"))
    assert not [name for name, count in counts.items() if count > 1]
