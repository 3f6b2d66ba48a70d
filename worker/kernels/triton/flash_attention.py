"""Long queries on Hopper, through torch's paged attention and its FlashAttention-3 back end.

The kernels that torch itself holds take only blocks of 256 tokens and have no Hopper path, so this
needs the optional `flash_attn_3` package. torch 2.11 has no paged attention.
"""

from importlib.util import find_spec

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import attention
from torch.nn.attention import varlen

from shoal.worker.kernels.operands import AttentionSpec, Batch, LayerCache
from shoal.worker.kernels.triton.shapes import ceil_div

WIDEST_HEAD = 256
TABLE_CHUNK = 1024


def is_offered(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cuda" or dtype == torch.float32 or not hasattr(varlen, "varlen_attn_out"):
        return False
    is_hopper = torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and find_spec("flash_attn_interface") is not None


def activate() -> None:
    """torch has one choice for the whole process."""
    if attention.current_flash_attention_impl() != "FA3":
        attention.activate_flash_attention_impl("FA3")


def suits(cache: LayerCache, spec: AttentionSpec) -> bool:
    """A window's blocks may be gone, and the library reads whole tiles."""
    extras = (spec.window, spec.softcap, spec.sinks, spec.relative_bias, spec.latent)
    if not spec.causal or cache.is_rounded or any(extra is not None for extra in extras):
        return False
    return spec.head_dim % 8 == 0 and spec.head_dim <= WIDEST_HEAD


@triton.jit(do_not_specialize=["context_lens", "block_ids", "table_starts", "table_stride"])
def table_kernel(
    plan,
    context_lens,
    block_ids,
    table_starts,
    tables,
    lengths,
    table_stride,
    BLOCK_SIZE: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """A sequence that has no long runs gets no context, so that the library passes over it."""
    sequence = tl.program_id(0)
    is_long = tl.load(plan + sequence + 1) > tl.load(plan + sequence)
    length = tl.where(is_long, tl.load(context_lens + sequence), 0)
    tl.store(lengths + sequence, length)
    source, blocks = block_ids + tl.load(table_starts + sequence), tl.cdiv(length, BLOCK_SIZE)
    for done in range(0, blocks, CHUNK):
        entries = done + tl.arange(0, CHUNK)
        own = tl.load(source + entries, entries < blocks)
        tl.store(tables + sequence.to(tl.int64) * table_stride + entries, own, entries < blocks)


def attend_long(
    queries: Tensor, out: Tensor, cache: LayerCache, spec: AttentionSpec, batch: Batch, plan: Tensor
) -> None:
    """Fill the rows of the plan's long queries. Those of its short ones become zeros."""
    sequences, size = batch.context_lens.shape[0], cache.block_size
    tables = plan.new_empty(sequences, ceil_div(batch.max_context_len, size))
    lengths = plan.new_empty(sequences)
    sources = (plan, batch.context_lens, batch.block_ids, batch.table_starts)
    table_kernel[(sequences,)](*sources, tables, lengths, tables.stride(0), size, TABLE_CHUNK)
    keys, values = (
        torch.unflatten(stored, 2, (size, -1)).transpose(1, 2)
        for stored in (cache.keys, cache.values)
    )
    varlen.varlen_attn_out(
        out,
        queries,
        keys,
        values,
        batch.query_starts,
        None,
        batch.max_query_len,
        batch.max_context_len,
        scale=spec.scale,
        window_size=(-1, 0),
        enable_gqa=True,
        seqused_k=lengths,
        block_table=tables,
        num_splits=1,
    )
