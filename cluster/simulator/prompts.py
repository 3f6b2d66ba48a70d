"""Block hashes for a trace, which says what its prompts share but not what they hold."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from shoal.cluster.simulator.traces import CHUNK_TOKENS, TraceRequest
from shoal.engine.inputs import BlockHash


def prompt_hashes(trace: Sequence[TraceRequest], block_size: int) -> list[list[BlockHash]]:
    """For each request, the names of its full blocks, as far as its chunk ids reach."""
    names: dict[tuple[BlockHash, tuple[int, ...]], BlockHash] = {}
    prompts = []
    for request in trace:
        known_tokens = min(request.prompt_tokens, len(request.chunk_ids) * CHUNK_TOKENS)
        hashes = [b"the cache of " + request.tenant.encode(errors="replace")]
        for end in range(block_size, known_tokens + 1, block_size):
            first, last = (end - block_size) // CHUNK_TOKENS, (end - 1) // CHUNK_TOKENS
            key = (hashes[-1], request.chunk_ids[first : last + 1])
            hashes.append(names.setdefault(key, len(names).to_bytes(8)))
        prompts.append(hashes[1:])
    return prompts


def pooled_hits(prompts: Sequence[Sequence[BlockHash]], num_blocks: int) -> int:
    """The blocks that one LRU cache would hit, if it held nothing but prompts."""
    cache: OrderedDict[BlockHash, None] = OrderedDict()
    hits = 0
    for hashes in prompts:
        hits += sum(1 for _ in takewhile(cache.__contains__, hashes))
        for block_hash in reversed(hashes):
            cache[block_hash] = None
            cache.move_to_end(block_hash)
        while len(cache) > num_blocks:
            cache.popitem(last=False)
    return hits
