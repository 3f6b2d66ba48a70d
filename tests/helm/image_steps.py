"""Runs the Dockerfile's Python steps for the CPU image, in a new environment with no container.

    python -m tests.helm.image_steps [TORCH_INDEX]

It needs no packages, so CI can run it while those of the tests are being installed.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
STEPS = [
    line.split(maxsplit=1)
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", "").splitlines()
    if line and not line.startswith("#")
]
COPIED = [name for kind, rest in STEPS if kind == "COPY" for name in rest.split()[:-1]]


def copy_context(target):
    target.mkdir()
    for name in COPIED:
        if (ROOT / name).is_dir():
            ignore = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, target / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, target)


def run_steps(folder, torch_index):
    source, environment = folder / "src", folder / "environment"
    copy_context(source)
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    variables = dict(rest.split("=") for kind, rest in STEPS if kind == "ARG" and "=" in rest)
    variables["TORCH_INDEX"] = torch_index
    variables["PIP_QUIET"] = "1"
    variables["PIP_COMPILE"] = "false"  # half of the time, and few of those modules are imported
    variables["PATH"] = f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"
    commands = [re.sub(r"^--mount=\S+\s+", "", rest) for kind, rest in STEPS if kind == "RUN"]
    commands = [command for command in commands if command.startswith("python ")]
    assert len(commands) == 4, "the Dockerfile's steps have changed"
    for command in [*commands, "cd .. && shoal --help | grep 'Serve a model' && ray --version"]:
        subprocess.run(
            ["sh", "-c", command], cwd=source, env=os.environ | variables, check=True, timeout=900
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run_steps(Path(scratch), *sys.argv[1:] or ["https://download.pytorch.org/whl/cpu"])
    print("The image's steps give a working command, with compiled kernels.")
