import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shoal.worker.devices.openmp import torch_on_one_thread


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch may not expose its OpenMP")
def test_only_the_calling_thread_is_limited_and_only_meanwhile():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        with torch_on_one_thread(), ThreadPoolExecutor(1) as other:
            assert torch.get_num_threads() == 1
            assert other.submit(torch.get_num_threads).result() == 2
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
