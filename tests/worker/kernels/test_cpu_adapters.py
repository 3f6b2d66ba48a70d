"""Adapters inside the library's products, on each instruction set."""

import pytest
import torch
from torch.testing import assert_close

from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.cpu.kernels import CpuKernels
from shoal.worker.kernels.low_rank.bank import RowSlots
from shoal.worker.kernels.low_rank.layout import Factors
from shoal.worker.kernels.low_rank.sites import Origin, StoredPart
from shoal.worker.kernels.reference import ReferenceKernels
from tests.worker.kernels.cases import DTYPES, noise

OUTPUTS, INPUTS = 45, 67
SLOTS = torch.tensor([1, -1, 0, 0, 2, 1, 0] * 7, dtype=torch.int32)  # slot 2 is empty
RANKS = [{"gate": 3, "up": 20}, {"up": 5}]


def results(kernels, weights, factors, x, rows):
    bank = kernels.adapters
    gate, up = (StoredPart(n, (OUTPUTS, INPUTS), range(OUTPUTS), range(INPUTS)) for n in RANKS[0])
    gated = bank.attach(kernels.pack_gated(*weights), Origin.joining([gate, up]))
    looked_up = Origin.joining([up._replace(is_transposed=True)], use="lookup")
    table = bank.attach(kernels.pack(weights[1]), looked_up)
    bank.open(3)
    for slot, own in enumerate(factors):
        bank.put(slot, bank.sites, own.get)
    bank.select(RowSlots(SLOTS[rows], SLOTS[:0]))
    ids = (torch.arange(len(x)) % OUTPUTS)[rows]
    embedded = kernels.adapted(kernels.weight_rows(table, ids).float(), ids, table)
    return kernels.gated_linear(x[rows], gated, "silu"), embedded


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_they_match_the_reference_and_no_row_depends_on_the_others(routines, dtype):
    torch.manual_seed(0)
    weights = [*map(Floats(dtype).encode, noise(2, OUTPUTS, INPUTS) / 4)]
    factors = [
        {
            n: Factors(*((noise(*s) / 4).to(dtype) for s in ((r, INPUTS), (OUTPUTS, r))))
            for n, r in own.items()
        }
        for own in RANKS
    ]
    operands = weights, factors, noise(len(SLOTS), INPUTS).bfloat16().float()
    whole = results(CpuKernels(routines, dtype, 2), *operands, slice(None))
    plain = ReferenceKernels(torch.device("cpu"), dtype)
    assert_close(whole, results(plain, *operands, slice(None)), atol=1e-4, rtol=1e-4)
    for row in range(3):
        alone = results(CpuKernels(routines, dtype, 1), *operands, slice(row, row + 1))
        assert all(one[0].equal(each[row]) for one, each in zip(alone, whole, strict=True))
