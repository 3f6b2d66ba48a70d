"""The Dockerfile's Python steps for the CPU image, run in a new environment with no container."""

import os
import re
import shutil
import sys

import pytest

from tests.helm.chart import ROOT, run

STEPS = [
    line.split(maxsplit=1)
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    if line and not line.startswith("#")
]
COPIED = [name for kind, rest in STEPS if kind == "COPY" for name in rest.split()[:-1]]


def test_the_build_context_holds_what_is_copied():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    assert sorted(line[1:] for line in lines if line.startswith("!")) == sorted(COPIED)
    assert all((ROOT / name).exists() for name in COPIED)


@pytest.mark.skipif(
    not os.environ.get("SHOAL_TEST_TORCH_INDEX"),
    reason="it installs torch; set SHOAL_TEST_TORCH_INDEX to a package index with a CPU build",
)
@pytest.mark.timeout(1800)
def test_the_install_steps_give_a_working_command_with_compiled_kernels(tmp_path):
    source, environment = tmp_path / "src", tmp_path / "environment"
    source.mkdir()
    for name in COPIED:
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, source / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", environment)
    variables = dict(rest.split("=") for kind, rest in STEPS if kind == "ARG" and "=" in rest)
    variables["TORCH_INDEX"] = os.environ["SHOAL_TEST_TORCH_INDEX"]
    variables["PIP_COMPILE"] = "false"  # half of the time, and few of those modules are imported
    variables["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    commands = [re.sub(r"^--mount=\S+\s+", "", rest) for kind, rest in STEPS if kind == "RUN"]
    commands = [command for command in commands if command.startswith("python ")]
    assert len(commands) == 4
    for command in [*commands, "cd .. && shoal --help && ray --version"]:
        output = run("sh", "-c", f"cd {source} && {command}", environment=variables, timeout_s=900)
    assert "Serve a model" in output
    shutil.rmtree(environment)
