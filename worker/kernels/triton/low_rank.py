"""What adapters add to a product, in two launches: each row's latents, and then its outputs.

There is a program for every row. The first row of a tile to have some adapter computes all those
that have it, and the others leave. So a prompt's rows share the adapter's weights, a batch of many
adapters spreads over the device, and the grid depends only on the number of rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from shoal.worker.kernels.low_rank import bank, sites
from shoal.worker.kernels.low_rank.sites import AdapterSite
from shoal.worker.kernels.triton.shapes import ceil_div, dense_rows

ROWS, STEP = tl.constexpr(16), tl.constexpr(16)  # the least that tensor cores take
PANEL, ENTRY = tl.constexpr(sites.PANEL), tl.constexpr(bank.ENTRY)
_DOWN, _UP, _STARTS, _LATENTS, _WINDOW = map(tl.constexpr, range(bank.ENTRY))
_PANELS_AT_ONCE = 4
_PROGRAMS = 4096  # that are enough to fill a GPU


@triton.jit
def _entries(table, slots, experts, rows, real, CHOICES: tl.constexpr):
    """The address of each row's entry, or 0."""
    slot = tl.load(slots + rows // CHOICES, real, -1)
    entries = tl.load(table + slot, slot >= 0, 0)
    if experts is not None:
        entries += tl.where(entries != 0, tl.load(experts + rows, real, 0) * (8 * ENTRY), 0)
    return entries


@triton.jit
def _own_rows(table, slots, experts, num_rows, CHOICES: tl.constexpr):
    """This program's entry, or 0 if it has no work. Then its tile, and which rows share it."""
    row = tl.program_id(0)
    rows = row // ROWS * ROWS + tl.arange(0, ROWS)
    entries = _entries(table, slots, experts, rows, rows < num_rows, CHOICES)
    entry = tl.sum(tl.where(rows == row, entries, 0), 0)
    own = entries == entry
    is_first = tl.min(tl.where(own, rows, num_rows), 0) == row
    return tl.where(is_first, entry, 0), rows.to(tl.int64)[:, None], own[:, None]


@triton.jit
def _field(entry, FIELD: tl.constexpr):
    return tl.load(entry.to(tl.pointer_type(tl.int64)) + FIELD)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["table"])
def latents_kernel(
    x,
    latents,
    table,
    slots,
    experts,
    num_rows,
    in_features,
    x_stride,
    latent_stride,
    CHOICES: tl.constexpr,
    SHARING: tl.constexpr,
    LOOKUP: tl.constexpr,
    DEPTH: tl.constexpr,
):
    entry, rows, own = _own_rows(table, slots, experts, num_rows, CHOICES)
    if entry == 0:
        return
    down = tl.multiple_of(_field(entry, _DOWN).to(latents.dtype), 16)
    columns, depths = tl.arange(0, PANEL)[None, :], tl.arange(0, DEPTH)
    for panel in range(tl.program_id(1), _field(entry, _LATENTS) // PANEL, tl.num_programs(1)):
        weights = down + panel * ((in_features + 1) // 2 * 2) * PANEL + columns
        if LOOKUP:
            total = tl.load(weights + tl.load(x + rows, own, 0) * PANEL, own, 0.0).to(tl.float32)
        else:
            total = tl.full([ROWS, PANEL], 0.0, tl.float32)
            for done in range(0, in_features, DEPTH):
                at = done + depths
                inside = at < in_features
                inputs = x + rows // SHARING * x_stride + at[None, :]
                left = tl.load(inputs, own & inside[None, :], 0.0)
                right = tl.load(weights + at[:, None] * PANEL, inside[:, None], 0.0)
                total = tl.dot(left.to(right.dtype), right, total, input_precision="ieee")
        target = latents + rows * latent_stride + panel * PANEL + columns
        tl.store(target, total.to(latents.dtype.element_ty), own)


@triton.jit(do_not_specialize=["num_rows"], do_not_specialize_on_alignment=["table"])
def changes_kernel(
    out,
    latents,
    table,
    slots,
    experts,
    num_rows,
    out_features,
    latent_stride,
    CHOICES: tl.constexpr,
    GROUP: tl.constexpr,
):
    entry, rows, own = _own_rows(table, slots, experts, num_rows, CHOICES)
    if entry == 0:
        return
    window = _field(entry, _WINDOW)
    if window == 0:
        return
    up = tl.multiple_of(_field(entry, _UP).to(latents.dtype), 16)
    starts = _field(entry, _STARTS).to(tl.pointer_type(tl.int32))
    columns = tl.arange(0, GROUP)[None, :]
    for group in range(tl.program_id(1), (out_features + GROUP - 1) // GROUP, tl.num_programs(1)):
        start = tl.load(starts + group)
        total = tl.full([ROWS, GROUP], 0.0, tl.float32)
        # Steps start at multiples of their size, wherever the window does: ranks differ in that.
        for done in range(start // STEP * STEP, start + window, STEP):
            at = done + tl.arange(0, STEP)
            inside = (at >= start) & (at < start + window)
            left = tl.load(latents + rows * latent_stride + at[None, :], own & inside[None, :], 0.0)
            weights = up + (group * window + at[:, None] - start) * GROUP + columns
            right = tl.load(weights, inside[:, None], 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        outputs = group * GROUP + columns
        target, real = out + rows * out_features + outputs, own & (outputs < out_features)
        total += tl.load(target, real, 0.0).to(tl.float32)
        tl.store(target, total.to(out.dtype.element_ty), real)


def add_changes(
    out: Tensor,
    x: Tensor,
    site: AdapterSite,
    table: Tensor,
    slots: Tensor,
    experts: Tensor | None,
    dtype: torch.dtype,
) -> None:
    """`table` is the site's row of the bank's, and `dtype` that of the adapters' weights."""
    assert out.is_contiguous()
    count, width = out.shape
    latents = out.new_empty(count, site.most_latents, dtype=dtype)
    rows = (table, slots, None if experts is None else experts.contiguous(), count)
    x, choices = dense_rows(x), count // len(slots)
    latents_kernel[(count, _PANELS_AT_ONCE)](
        x,
        latents,
        *rows,
        site.inputs,
        x.stride(0),
        latents.stride(0),
        CHOICES=choices,
        SHARING=count // len(x),
        LOOKUP=not x.is_floating_point(),
        DEPTH=64 if dtype == torch.float32 else 256,
    )
    across = min(ceil_div(width, site.group), ceil_div(_PROGRAMS, count))
    changes_kernel[(count, across)](
        out, latents, *rows, width, latents.stride(0), CHOICES=choices, GROUP=site.group
    )
