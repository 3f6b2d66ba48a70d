"""The recurrent operations in plain torch, one token at a time."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.worker.kernels.operands import Batch, Convolution, Recurrence, StatePlace

Advance = Callable[[Tensor, int], tuple[Tensor, Tensor]]  # (state, row) -> (state, result)


def convolve(x: Tensor, convolution: Convolution, place: StatePlace, batch: Batch) -> Tensor:
    def advance(earlier: Tensor, row: int) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([earlier, x[row, None].float()])
        return inputs[1:], (inputs * convolution.weight).sum(0)

    out = _scan(advance, convolution.weight[1:].shape, x.shape[1], place, batch)
    if convolution.bias is not None:
        out += convolution.bias
    return (F.silu(out) if convolution.silu else out).to(x.dtype)


def recur(qkv: Tensor, steps: Tensor, rule: Recurrence, place: StatePlace, batch: Batch) -> Tensor:
    heads, width = len(rule.rates), rule.key_heads * rule.key_dim
    *both, values = qkv.float().tensor_split([width, 2 * width], 1)
    queries, keys = (torch.unflatten(x, 1, (-1, rule.key_dim))[:, rule.key_head_of] for x in both)
    values = torch.unflatten(values, 1, (heads, -1))
    shares = F.softplus(steps[:, :heads].float() + rule.step_bias).clamp(*rule.step_limits)
    decays = (rule.rates * shares).exp()
    if rule.skip is None:
        queries, keys = (x * (x.square().sum(2, True) + 1e-6).rsqrt() for x in (queries, keys))
        queries, shares = queries * rule.key_dim**-0.5, steps[:, heads:].float().sigmoid()

    def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
        state, key = state * decays[row, :, None, None], keys[row, :, :, None]
        news = values[row] - (state * key).sum(1) if rule.skip is None else values[row]
        state += key * (news * shares[row, :, None])[:, None]
        result = (state * queries[row, :, :, None]).sum(1)
        return state, result if rule.skip is None else result + values[row] * rule.skip[:, None]

    shape = (heads, rule.key_dim, rule.value_dim)
    return _scan(advance, shape, heads * rule.value_dim, place, batch).to(qkv.dtype)


def _scan(
    advance: Advance, shape: Sequence[int], width: int, place: StatePlace, batch: Batch
) -> Tensor:
    pool, slots, positions = place.pool, batch.slots.tolist(), batch.positions.tolist()
    out, blank = pool.new_zeros(len(slots), width), pool.new_zeros(shape)
    floats = place.offset + torch.arange(blank.numel(), device=pool.device).view(shape)
    pages, columns = floats // pool.shape[2], floats % pool.shape[2]
    entries, planes = pages // len(pool), pages % len(pool)
    bounds = pairwise(batch.query_starts.tolist())
    for (start, end), table in zip(bounds, batch.table_starts.tolist(), strict=True):
        state = blank
        if start < end and positions[start]:
            state = pool[planes, batch.block_ids[table + entries], columns]
        for row in range(start, end):
            state, result = advance(state, row)
            out[row] = result.flatten()
            if slots[row] >= 0:
                pool[planes, batch.block_ids[slots[row] + entries], columns] = state
    return out
