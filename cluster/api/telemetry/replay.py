"""What a log line must say of a call for `shoal simulate` to replay it. None of it is text."""

from collections.abc import Sequence

from shoal.engine.inputs import Inputs, block_hashes
from shoal.engine.messages import Request

CHUNK_TOKENS = 512  # for each of `hash_ids`, as in Mooncake's traces


def replay_fields(requests: Sequence[Request], secret: str) -> dict[str, object]:
    """Without `secret`, nobody can test a guess at a prompt against its ids."""
    first, ids = requests[0], []
    if len(requests) == 1:
        salt = f"{secret}:{first.options.cache_salt or ''}"
        inputs = Inputs(first.prompt_ids, salt=salt, adapter=first.adapter, images=first.images)
        ids = [int.from_bytes(name[:4]) for name in block_hashes(inputs, CHUNK_TOKENS)]
    choices = first.options.num_choices
    return {
        "prompts": len(requests) if len(requests) > 1 else None,
        "choices": choices if choices > 1 else None,
        "hash_ids": ids or None,
    }
