"""Adapters' kernels against the products that they stand for."""

import pytest
import torch

from shoal.worker.checks import Check, Checks
from shoal.worker.formats.floats import Floats
from shoal.worker.kernels.low_rank.bank import RowSlots
from shoal.worker.kernels.low_rank.layout import Factors
from shoal.worker.kernels.low_rank.sites import Origin, StoredPart
from shoal.worker.kernels.operands import ExpertWeight, Linear
from shoal.worker.kernels.reference import ReferenceKernels
from shoal.worker.kernels.routing import RoutingRule
from shoal.worker.kernels.triton import TritonKernels
from shoal.worker.kernels.triton.checked import CheckedKernels

INPUTS, WIDTHS = 75, {"q": 70, "k": 9, "v": 66}
SLOTS = [1, -1, 0, 0, 2] * 4
# The second leaves a tensor alone, and the third slot is empty.
RANKS = [{"q": 3, "k": 20, "v": 16}, {"q": 5, "v": 1}, {}]


def adapters(dtype):
    return [
        {
            name: Factors(
                *((torch.randn(shape) / 4).to(dtype) for shape in ((r, INPUTS), (WIDTHS[name], r)))
            )
            for name, r in ranks.items()
        }
        for ranks in RANKS
    ]


def fill(kernels, factors, slots):
    bank = kernels.adapters
    bank.open(len(factors))
    for slot, own in enumerate(factors):
        bank.put(slot, bank.sites, own.get)
    bank.select(RowSlots(*[torch.tensor(slots, dtype=torch.int32, device=kernels.device)] * 2))


def part(name, rows=None):
    return StoredPart(name, (WIDTHS[name], INPUTS), rows or range(WIDTHS[name]), range(INPUTS))


def changes(device, factors, x, slots, parts):
    kernels, origin = TritonKernels(device, x.dtype, deterministic=True), Origin.joining(parts)
    linear = kernels.adapters.attach(Linear(INPUTS, origin.outputs), origin)
    fill(kernels, factors, slots)
    out = torch.zeros(len(x), origin.outputs, dtype=x.dtype, device=device)
    return kernels.adapted(out, x.to(device), linear).cpu()


def test_joined_projections_in_any_batch_and_on_any_rank(device, dtype):
    factors, x = adapters(dtype), torch.randn(len(SLOTS), INPUTS).to(dtype)
    whole = changes(device, factors, x, SLOTS, [*map(part, WIDTHS)])
    for row, slot, actual in zip(x.float(), SLOTS, whole, strict=True):
        own = factors[slot]
        expected = [
            own[n].up.float() @ (own[n].down.float() @ row) if n in own else torch.zeros(width)
            for n, width in WIDTHS.items()
        ]
        tolerance = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}[dtype]
        torch.testing.assert_close(actual.float(), torch.cat(expected), rtol=0, atol=tolerance)
    share = [part("q", range(3, 67)), part("k", range(2)), part("v", range(60, 66))]
    columns = [*range(3, 67), 70, 71, *range(139, 145)]
    assert changes(device, factors, x[2:3], SLOTS[2:3], share).equal(whole[2:3, columns])


@pytest.mark.parametrize("gate", [None, "silu"])
def test_experts_and_tables_pass_their_trials_and_equal_plain_torch(device, dtype, gate):
    factors, slots, results = adapters(dtype), SLOTS[:9], []
    weights = [Floats(dtype).encode(torch.randn(70, INPUTS) / 8) for _ in range(3)]
    x, logits, ids = torch.randn(9, INPUTS).to(dtype), torch.randn(9, 3), torch.arange(9).int() * 7
    checked = CheckedKernels(device, dtype, False, checks := Checks())
    for kernels in checked, ReferenceKernels(device, dtype):
        bank = kernels.adapters
        stack = kernels.pack_experts(3, (ExpertWeight([each]) for each in weights))
        stack = bank.attach_stack(stack, Origin(lambda e: [part("qkv"[e])], 70))
        looked_up = Origin.joining([part("q")._replace(is_transposed=True)], use="lookup")
        table = bank.attach(kernels.pack(weights[0]), looked_up)
        fill(kernels, factors, slots)
        choice, own = kernels.choose(logits.to(device), RoutingRule(3, 2)), ids.to(device)
        mixed = kernels.project_grouped(x.to(device), stack, choice, gate)
        assert not mixed.equal(kernels.grouped_linear(x.to(device), stack, choice, gate))
        results.append((mixed, kernels.adapted(kernels.weight_rows(table, own), own, table)))
    tolerance = {torch.float32: 1e-4, torch.float16: 0.02, torch.bfloat16: 0.15}[dtype]
    torch.testing.assert_close(*results, rtol=tolerance, atol=tolerance)
    assert Check("adapters") in checks.made
    assert not any(check.fault for check in checks.made)
