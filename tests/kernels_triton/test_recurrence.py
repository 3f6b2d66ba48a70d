import pytest
import torch

from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.triton import TritonKernels
from tests.worker.kernels.recurrences import check_recurrence


@pytest.mark.parametrize("shape", [(True, 10, 40), (False, 16, 12)], ids=["delta", "mamba"])
def test_a_recurrence_gives_the_same_bits_from_any_saved_state(device, shape):
    reference = ReferenceKernels(torch.device("cpu"), torch.float32)
    check_recurrence(TritonKernels(device, torch.float32), reference, *shape)
