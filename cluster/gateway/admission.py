"""Whether a call would overfill the queue. The heaviest tenant is the first to be refused."""

from collections import Counter
from collections.abc import Sequence

from shoal.cluster.config.model import Config
from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.routing.queue_share import is_light
from shoal.cluster.routing.router import OUTPUT_GUESS_TOKENS
from shoal.engine.errors import Overloaded
from shoal.engine.messages import Request
from shoal.engine.scheduling.share import FairShare


class Admission:
    """Counts the sequences that are open at one gateway, by whose they are."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._open: Counter[FairShare] = Counter()

    def add(self, request: Request) -> None:
        self._open[request.share] += request.num_places

    def remove(self, request: Request) -> None:
        self._open[request.share] -= request.num_places
        if not self._open[request.share]:
            del self._open[request.share]

    def check(self, requests: Sequence[Request], links: Sequence[ReplicaLink]) -> None:
        """Raise `Overloaded` if more than `max_queued` sequences would then have to wait.

        A tenant that has far less than the others is let past that, as far again.
        """
        config, share = self._config, requests[0].share
        width = sum(request.num_places for request in requests)
        # A call that is wider than the queue can still go into an empty one.
        least = 1 if requests[0].pooling else len(requests)
        waiting = self._open.total() + min(width, max(config.max_queued, least))
        if waiting <= config.max_queued:
            return
        waiting -= sum(self._takes(link, requests) for link in links)
        # With no replica, one may always wait, or nothing would wake a server that is at zero.
        most = max(config.max_queued, 0 if links else 1)
        if is_light(share, width, self._open):
            most += config.max_queued + config.max_running
        if waiting > most:
            raise queue_is_full(config)

    def _takes(self, link: ReplicaLink, requests: Sequence[Request]) -> int:
        """The sequences that a replica has started, and those that it has room to start."""
        started = sum(
            tracked.request.options.num_sequences
            for tracked in link.requests.values()
            if tracked.attempt is not None and tracked.attempt.has_output
        )
        blocks_each = -(-max(map(_expected_tokens, requests)) // self._config.block_size)
        fit = link.snapshot.stats.free_blocks // blocks_each * requests[0].options.num_sequences
        room = min(self._config.max_running - started, fit)
        return started + link.ready * max(room, 0 if started else 1)


def queue_is_full(config: Config) -> Overloaded:
    return Overloaded(f"the queue is full (max_queued is {config.max_queued}); try again soon")


def _expected_tokens(request: Request) -> int:
    output = min(request.options.max_new_tokens or OUTPUT_GUESS_TOKENS, OUTPUT_GUESS_TOKENS)
    return len(request.prompt_ids) + output * request.options.num_choices
