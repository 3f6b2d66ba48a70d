"""Shoal's unchanged `device="cuda"` code, on the simulated GPUs of `device/`.

They cannot be uninstalled, so these tests run only in a process that has no others.
"""

import gc
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from tests.models import save_tiny_model
from tests.simulated_cuda.device import gpu, install

FOLDER = Path(__file__).parent

collect_ignore_glob = [] if find_spec("triton") else ["*.py"]


@pytest.fixture(scope="session", autouse=True)
def _simulated_gpus(request):
    alone = all(FOLDER in item.path.parents for item in request.session.items)
    if not alone or os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1 and a process of its own; see make test-kernels")
    if torch.version.cuda or torch.version.hip:
        pytest.skip("the simulated GPUs need the CPU build of torch")
    install()
    torch.set_num_threads(1)
    gc.freeze()  # every engine starts with a full collection, which can skip all these modules
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDER / "followers")
        for name in "SHOAL_KERNELS", "SHOAL_CUDA_GRAPHS":
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(autouse=True)
def _no_fault_goes_unseen():
    gpu.reset()
    yield
    assert not gpu.faults


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A folder, and transformers' model of it."""
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny_model(folder)
