"""Whether a call would overfill the queue."""

from collections.abc import Sequence

from shoal.cluster.config.model import Config
from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.routing.messages import PlacementRequest
from shoal.cluster.routing.router import OUTPUT_GUESS_TOKENS
from shoal.engine.errors import Overloaded
from shoal.engine.inputs import block_hashes
from shoal.engine.messages import Request
from shoal.engine.prompt_forms import PromptForm


def check_room(
    requests: Sequence[Request], num_open: int, links: Sequence[ReplicaLink], config: Config
) -> None:
    """Raise `Overloaded` if more than `max_queued` requests would then have to wait.

    A request waits if it has produced nothing, unless some replica has room to start it.
    """
    waiting = num_open + len(requests)
    if waiting <= config.max_queued:
        return
    blocks_each = -(-max(map(_expected_tokens, requests)) // config.block_size)
    for link in links:
        attempts = (tracked.attempt for tracked in link.requests.values())
        started = sum(attempt is not None and attempt.has_output for attempt in attempts)
        room = min(config.max_running - started, link.snapshot.stats.free_blocks // blocks_each)
        waiting -= started + link.ready * max(room, 0 if started else 1)
    # With no replica, one may always wait, or nothing would wake a server that has scaled to zero.
    if waiting > max(config.max_queued, 0 if links else 1):
        raise Overloaded(f"the queue is full (max_queued is {config.max_queued}); try again soon")


def placement_request(request: Request, form: PromptForm, config: Config) -> PlacementRequest:
    """What the router needs to know of an attempt."""
    options, hashes = request.options, []
    if config.prefix_caching:
        hashes = block_hashes(form.inputs(request.prompt_ids, options), config.block_size)
    return PlacementRequest(
        booking_id=request.id,
        prompt_tokens=len(request.prompt_ids) + sum(len(c.token_ids) for c in request.resume or ()),
        output_tokens=options.max_new_tokens,
        sequences=options.num_sequences,
        block_hashes=hashes,
    )


def _expected_tokens(request: Request) -> int:
    output = min(request.options.max_new_tokens or OUTPUT_GUESS_TOKENS, OUTPUT_GUESS_TOKENS)
    return len(request.prompt_ids) + output * request.options.num_choices
