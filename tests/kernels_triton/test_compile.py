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
# An A100 has 163 KiB for a program, but an A10, which runs the same code, has only 99.
SHARED_MEMORY = {80: 99 * 1024, 90: 227 * 1024, 89: 99 * 1024, 100: 227 * 1024}
# Every chip gets the hot binaries, and these get the rarer variants too.
VARIANTS = {80: DTYPES, 90: DTYPES, 89: [], 100: []}

pytestmark = pytest.mark.skipif(
    os.environ.get("TRITON_INTERPRET") != "1", reason="slow; see make test-kernels"
)


def compile_for(architecture):
    module = "tests.kernels_triton.compile_kernels"
    return subprocess.run(
        [sys.executable, "-m", module, str(architecture), *VARIANTS[architecture]],
        env=os.environ | {"TRITON_INTERPRET": "0", "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        check=False,
    )


@pytest.fixture(scope="module")
def results():
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(SHARED_MEMORY, pool.map(compile_for, SHARED_MEMORY), strict=True))


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_every_kernel_compiles_within_shared_memory_and_no_hot_one_spills(results, architecture):
    result = results[architecture]
    assert result.returncode == 0, result.stderr
    binaries = [json.loads(line) for line in result.stdout.splitlines()]
    source = "".join(path.read_text() for path in Path(back_end.__file__).parent.glob("*.py"))
    counts = Counter(binary["kernel"] for binary in binaries)
    assert set(counts) == set(re.findall(r"def (\w+_kernel)\(", source))
    assert [b for b in binaries if b["shared"] > SHARED_MEMORY[architecture]] == []
    assert [b for b in binaries if b["hot"] and b["spilled"]] == []
    for name in "attention", "matmul", "grouped", "rotate", "norm", "recur":
        assert counts[f"{name}_kernel"] >= len(VARIANTS[architecture])
