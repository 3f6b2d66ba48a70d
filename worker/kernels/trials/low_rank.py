"""The trial of adapters' products: two made-up adapters on a real site, beside rows with none."""

from functools import partial

import torch
from torch import Tensor

from shoal.worker.kernels.low_rank.bank import AdapterBank
from shoal.worker.kernels.low_rank.layout import Factors
from shoal.worker.kernels.low_rank.plain import add_changes
from shoal.worker.kernels.low_rank.sites import AdapterSite, Origin, StoredPart
from shoal.worker.kernels.operands import Linear
from shoal.worker.kernels.trials.judge import Judge, Operation, on_host

_RANKS = (3, 18)
_SLOTS = (1, -1, 0, 1, 1, 0)
_TILE = 16  # rows; the trial has more


def try_low_rank(
    judge: Judge, add: Operation, out: Tensor, x: Tensor, real: AdapterSite, choices: int | None
) -> None:
    """`add` takes the site's table after the site. `choices` are each token's experts, if any."""
    bank, site = _bank_like(judge, real)
    tokens = -(-(_TILE + 2) // (choices or 1)) + 2
    slots, count = judge.ints((_SLOTS * tokens)[:tokens]), tokens * (choices or 1)
    experts = None
    if choices:
        experts = judge.integers(site.origin.experts, tokens, choices).int().to(judge.device)
    ids = None if x.is_floating_point() else partial(judge.integers, site.inputs)
    x, out = judge.like(x, count * len(x) // len(out), ids), judge.like(out, count)
    expected = on_host(out).float()
    add_changes(expected, on_host(x), site, on_host(slots), on_host(experts))
    add(out, x, site, bank.table[0], slots, experts)
    judge.compare(f"{count} rows by {site.outputs} x {site.inputs}", out, expected)


def _bank_like(judge: Judge, real: AdapterSite) -> tuple[AdapterBank, AdapterSite]:
    """Its one site joins two tensors, and has up to two experts."""
    bank, dtype = AdapterBank(judge.device, judge.reference.dtype), judge.reference.dtype
    inputs, middle = range(real.inputs), real.outputs // 2
    halves = {"first": range(middle), "second": range(middle, real.outputs)}
    shape = (real.outputs, real.inputs)
    parts = [StoredPart(name, shape, rows, inputs, rows.start) for name, rows in halves.items()]
    origin = Origin(lambda e: parts[e:], real.outputs, experts=min(real.origin.experts, 2))
    site = bank.attach(Linear(real.inputs, real.outputs), origin).site
    assert site is not None
    bank.open(len(_RANKS))
    size = 1 if real.origin.use == "lookup" else real.inputs**-0.5
    for slot, rank in enumerate(_RANKS):
        factors = {
            name: Factors(
                (judge.normal(rank, real.inputs) * size).to(dtype),
                (judge.normal(real.outputs, rank) * rank**-0.5).to(dtype),
            )
            for name in halves
        }
        bank.put(slot, [site], factors.get)
    return bank, site
