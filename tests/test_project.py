"""Rules that hold across the project."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.hub_models import DEFAULT_MODEL

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("**/*.md"))]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def test_the_python_pages_examples_run(tmp_path, chat_model):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    (script := tmp_path / "examples.py").write_text(
        "\n".join(blocks).replace(DEFAULT_MODEL, chat_model)
    )
    assert "Paris" in subprocess.check_output([sys.executable, script], text=True, cwd=tmp_path)


def test_whatever_the_source_imports_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    declared = {
        canonicalize_name(Requirement(line).name)
        for line in (*project["dependencies"], *extras["plot"])
    }
    declared |= {"triton", "grpcio-tools"}  # with torch's GPU builds, and only to write the stubs
    owners = packages_distributions()
    for folder in ("engine", "worker", "cluster", "protos"):
        for path in (ROOT / folder).rglob("*.py"):
            lines = re.findall(
                r"^ *(?:from (\w+)[\w.]* import|import (\w+))", path.read_text(), re.M
            )
            for name in {"".join(line) for line in lines} - {"shoal", *sys.stdlib_module_names}:
                assert declared & {*map(canonicalize_name, owners.get(name, [name]))}, (path, name)
