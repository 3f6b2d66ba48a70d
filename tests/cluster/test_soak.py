"""The short soak: nodes in network namespaces, TLS, a disk tier, and a head that is lost."""

import subprocess
import sys

import pytest

from benchmarks.soak import sandbox
from tests.cluster.servers import ROOT

pytestmark = pytest.mark.ray


@pytest.mark.timeout(1200)
def test_no_answer_is_lost_or_changed():
    if obstacle := sandbox.obstacle():  # in CI too, whose container may not allow namespaces
        pytest.skip(obstacle)
    command = [sys.executable, "-m", "benchmarks.soak", "--short"]
    soak = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert soak.returncode == 0, soak.stdout + soak.stderr
    assert soak.stdout.endswith("passed\n")
