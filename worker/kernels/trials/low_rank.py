"""The trial of adapters' products: two made-up adapters on a real site, beside rows with none."""

from functools import partial

import torch
from torch import Tensor

from shoal.worker.kernels.low_rank.bank import AdapterBank
from shoal.worker.kernels.low_rank.layout import Factors
from shoal.worker.kernels.low_rank.plain import add_changes
from shoal.worker.kernels.low_rank.sites import AdapterSite, Origin, StoredPart
from shoal.worker.kernels.operands import Linear
from shoal.worker.kernels.trials.judge import HOST, Judge, Operation, on_host

_RANKS, _NAMES = (3, 18), ("first", "second")
_SLOTS = (1, -1, 0, 1, 1, 0)
_TILE = 16  # rows; the trial has more


def try_low_rank(
    judge: Judge, add: Operation, out: Tensor, x: Tensor, real: AdapterSite, choices: int | None
) -> None:
    """`add` takes the site's table after the site. `choices` are each token's experts, if any."""
    factors = [_factors(judge, real, rank) for rank in _RANKS]
    (bank, site), (_, known) = (_bank_like(judge, real, factors, d) for d in (judge.device, HOST))
    tokens = -(-(_TILE + 2) // (choices or 1)) + 2
    slots, count = judge.ints((_SLOTS * tokens)[:tokens]), tokens * (choices or 1)
    experts = None
    if choices:
        experts = judge.integers(site.origin.experts, tokens, choices).int().to(judge.device)
    ids = None if x.is_floating_point() else partial(judge.integers, site.inputs)
    x, out = judge.like(x, count * len(x) // len(out), ids), judge.like(out, count)
    expected = on_host(out).float()
    add_changes(expected, on_host(x), known, on_host(slots), on_host(experts))
    add(out, x, site, bank.table[0], slots, experts)
    judge.compare(f"{count} rows by {site.outputs} x {site.inputs}", out, expected)


def _factors(judge: Judge, real: AdapterSite, rank: int) -> dict[str, Factors]:
    dtype, size = judge.reference.dtype, 1 if real.origin.use == "lookup" else real.inputs**-0.5
    return {
        name: Factors(
            (judge.normal(rank, real.inputs) * size).to(dtype),
            (judge.normal(real.outputs, rank) * rank**-0.5).to(dtype),
        )
        for name in _NAMES
    }


def _bank_like(
    judge: Judge, real: AdapterSite, factors: list[dict[str, Factors]], device: torch.device
) -> tuple[AdapterBank, AdapterSite]:
    """Its one site joins two tensors, and has up to two experts."""
    bank, shape = AdapterBank(device, judge.reference.dtype), (real.outputs, real.inputs)
    halves = range(real.outputs // 2), range(real.outputs // 2, real.outputs)
    parts = [
        StoredPart(name, shape, rows, range(real.inputs), rows.start)
        for name, rows in zip(_NAMES, halves, strict=True)
    ]
    origin = Origin(lambda e: parts[e:], real.outputs, experts=min(real.origin.experts, 2))
    site = bank.attach(Linear(real.inputs, real.outputs), origin).site
    assert site is not None
    bank.open(len(factors))
    for slot, own in enumerate(factors):
        bank.put(slot, [site], own.get)
    return bank, site
