import pytest
import torch

from shoal.worker.kernels.cpu.kernels import CpuKernels
from tests.worker.kernels.cases import reference
from tests.worker.kernels.recurrences import RecurrentCase, check_recurrence


@pytest.mark.parametrize("is_delta", [True, False], ids=["delta", "mamba"])
@pytest.mark.parametrize("sizes", [(5, 3), (128, 200)], ids=str)
def test_a_recurrence_gives_the_same_bits_from_any_saved_state(routines, is_delta, sizes):
    check_recurrence(CpuKernels(routines, torch.float32, 3), reference(), is_delta, *sizes)


def test_a_table_that_leaves_the_pool_is_refused(routines):
    kernels = CpuKernels(routines, torch.float32, 1)
    case = RecurrentCase(kernels, True, 8, 8)
    case.tables[0, -1] = case.pool.shape[1]
    for arguments in {"starts": [0]}, {"starts": [3], "saves": [{}]}:
        with pytest.raises(IndexError, match="out of range"):
            case.run(kernels, [2], **arguments)
