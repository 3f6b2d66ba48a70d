import json
import os
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from shoal.worker.kernels import triton as back_end

DTYPES = ["bfloat16", "float16", "float32"]
# An A100 has 163 KiB for a program and an H100 has 227, but an A10 or an L4 has only 99.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024}

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="slow; see make test-kernels"
)


def compile_for(architecture):
    module = "tests.kernels_triton.compile_kernels"
    return subprocess.run(
        [sys.executable, "-m", module, str(architecture), *DTYPES],
        env=os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture(scope="module")
def results():
    with ThreadPoolExecutor() as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles_within_shared_memory(results, architecture):
    result = results[architecture]
    assert result.returncode == 0, result.stderr
    binaries = [json.loads(line) for line in result.stdout.splitlines()]
    source = "".join(path.read_text() for path in Path(back_end.__file__).parent.glob("*.py"))
    counts = Counter(binary["kernel"] for binary in binaries)
    assert set(counts) == set(re.findall(r"def (\w+_kernel)\(", source))
    for name in "copy", "sort", "choose_all":  # they move bytes and indices
        del counts[f"{name}_kernel"]
    assert min(counts.values()) >= len(DTYPES)
    assert all(binary["bytes"] > 0 for binary in binaries)
    assert [b for b in binaries if b["shared"] > SHARED_MEMORY[architecture]] == []
