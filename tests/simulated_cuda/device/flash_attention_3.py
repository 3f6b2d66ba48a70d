"""The `flash_attn_3` package, with the rules of its `mha_fwd`. torch's own wrappers call it."""

import sys
from contextlib import contextmanager
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch.nn import attention

from tests.simulated_cuda.device.gpu import Fault, gpu_of
from tests.simulated_cuda.device.graphs import launch

_FORWARD = """fwd(Tensor q, Tensor k, Tensor v, Tensor? k_new, Tensor? v_new, Tensor? q_v,
Tensor(out!)? out, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cu_seqlens_k_new,
Tensor? seqused_q, Tensor? seqused_k, int? max_seqlen_q, int? max_seqlen_k, Tensor? page_table,
Tensor? kv_batch_idx, Tensor? leftpad_k, Tensor? rotary_cos, Tensor? rotary_sin,
Tensor? seqlens_rotary, Tensor? q_descale, Tensor? k_descale, Tensor? v_descale,
float? softmax_scale, bool is_causal, int window_size_left, int window_size_right,
int attention_chunk, float softcap, bool is_rotary_interleaved, Tensor? scheduler_metadata,
int num_splits, bool? pack_gqa, int sm_margin) -> (Tensor(out!), Tensor, Tensor, Tensor)"""


@contextmanager
def installed():
    _library()
    name = "flash_attn_interface"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, name, module_from_spec(ModuleSpec(name, None)))
        try:
            yield
        finally:
            if attention.current_flash_attention_impl():
                attention.restore_flash_attention_impl()


@cache
def _library():
    library = torch.library.Library("flash_attn_3", "DEF")
    library.define(_FORWARD)
    library.define("bwd() -> ()")
    library.impl("fwd", _forward, "CUDA")
    return library


def _forward(*arguments):
    names = [argument.name for argument in torch.ops.flash_attn_3.fwd.default._schema.arguments]
    given = dict(zip(names, arguments, strict=True))
    q, k, v, out = (given[name] for name in ("q", "k", "v", "out"))
    starts, lengths, table = (given[name] for name in ("cu_seqlens_q", "seqused_k", "page_table"))
    floats, ints = (q, k, v, out), (starts, lengths, table)
    rules = {
        "one 16-bit dtype": {x.dtype for x in floats} in ({torch.float16}, {torch.bfloat16}),
        "one device": len({x.device for x in (*floats, *ints)}) == 1,
        "int32 indices": all(x.dtype == torch.int32 for x in ints),
        "dense last axes": all(x.stride(-1) == 1 for x in (*floats, *ints)),
        "rows on 16 bytes": all(x.data_ptr() % 16 == 0 for x in floats)
        and all(stride % 8 == 0 for x in floats for stride in x.stride()[:-1]),
        "no cu_seqlens_k with a page table": given["cu_seqlens_k"] is None,
        "an entry for each sequence": len(starts) - 1 == len(lengths) == len(table),
        "pages of [tokens, heads, size]": k.dim() == 4 and k.shape == v.shape,
        "heads of one size": out.shape == q.shape and q.shape[2] == k.shape[3],
        "heads of up to 256, in eights": q.shape[2] <= 256 and q.shape[2] % 8 == 0,
        "even groups of heads": q.shape[1] % k.shape[2] == 0,
        "plain causal attention here": given["is_causal"] and given["window_size_left"] < 0,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise Fault(f"FlashAttention-3 needs {', '.join(broken)}")
    scalars = (given["max_seqlen_q"], given["softmax_scale"])
    launch(gpu_of(q.device), "flash_attn_3", _attend, *floats, *ints, *scalars)
    return out, *(q.new_empty(q.shape[1], len(q), dtype=torch.float32) for _ in range(3))


def _attend(q, k, v, out, starts, lengths, table, longest_query, scale):
    """The last query sees the last key. A sequence without keys gets zeros."""
    for (start, end), length, pages in zip(
        pairwise(starts.tolist()), lengths.tolist(), table, strict=True
    ):
        if end - start > longest_query or length > len(pages) * k.shape[1]:
            raise Fault("FlashAttention-3 is given a sequence that is longer than its bound")
        out[start:end] = 0
        if length and start < end:
            used = pages[: -(-length // k.shape[1])]
            keys, values = (x[used].flatten(0, 1)[:length].transpose(0, 1).float() for x in (k, v))
            seen = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
            queries = q[start:end].transpose(0, 1).float()
            result = F.scaled_dot_product_attention(
                queries, keys, values, seen, scale=scale, enable_gqa=True
            )
            out[start:end] = result.transpose(0, 1)
