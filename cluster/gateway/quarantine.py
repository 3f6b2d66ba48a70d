"""Telling a request that kills replicas from the requests that were beside it.

Every request on a lost replica gains suspicion. A suspect next runs alone, on a replica that has
been emptied for it. If it gets some way there it rejoins the others. If it kills on, it fails,
and the same request is refused for a while.
"""

import time
from array import array
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b

from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.gateway.stream import Attempt, TrackedRequest
from shoal.engine.errors import InvalidRequest, ShoalError
from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from shoal.engine.options.traits import Compiled

_SUSPECT_AT = 3
_GUILTY_AT = 4  # never one loss alone: that replica may have been broken already
_TRIAL_TOKENS = 8
_REMEMBERED_S = 3600  # not for ever: the replicas themselves may have been at fault
_MAX_REMEMBERED = 1024
_INCIDENTAL = ("seed", "cache_salt", "priority", "max_new_tokens", "max_time")


class Quarantine:
    """One suspect is on trial at a time. `on_trial_end` is called when its replica is free."""

    def __init__(self, on_trial_end: Callable[[], None]) -> None:
        self._on_trial_end = on_trial_end
        self._on_trial: TrackedRequest | None = None
        self._killers = _Killers()

    def check(self, requests: Sequence[Request]) -> None:
        self._killers.check(requests)

    def open_to_all(self, links: list[ReplicaLink]) -> list[ReplicaLink]:
        trial = self._on_trial and self._on_trial.attempt
        return [link for link in links if not (trial and link is trial.link)]

    def start_trial(self, waiting: Iterable[TrackedRequest]) -> TrackedRequest | None:
        """The suspect that must now be sent to an emptied replica, if one is due."""
        if self._on_trial is not None:
            return None
        self._on_trial = next((each for each in waiting if each.is_suspect), None)
        return self._on_trial

    def end_trial_of(self, tracked: TrackedRequest) -> None:
        if tracked is self._on_trial:
            self._on_trial = None
            self._on_trial_end()

    def note_output(self, suspect: TrackedRequest, attempt: Attempt) -> None:
        """Each further loss doubles the trial, which catches a request that kills now and then."""
        tokens = _TRIAL_TOKENS << (suspect.suspicion - _SUSPECT_AT)
        if attempt.tokens >= tokens * suspect.request.options.num_choices:
            suspect.is_suspect, suspect.guilt = False, 0
            self.end_trial_of(suspect)

    def blame(self, tracked: TrackedRequest, attempt: Attempt) -> ShoalError | None:
        """Charge a request with the loss of its replica. Returns its error, if it must fail."""
        # Resumed at the token that kills, a request makes no progress. A bystander usually does.
        weight = 1 if attempt.has_output else 2
        tracked.guilt += weight if tracked.is_suspect else 0  # only a suspect runs alone
        tracked.suspicion += weight
        tracked.is_suspect = tracked.suspicion >= _SUSPECT_AT
        if tracked.guilt < _GUILTY_AT:
            return None
        self._killers.remember(tracked.request, was_accepted=attempt.accepted)
        return ShoalError(
            "this request brought down several replicas, the last while running alone; do not retry"
        )


class _Killers:
    """The requests that were found guilty. One tenant's never shut out another's."""

    def __init__(self) -> None:
        self._until: dict[bytes, float] = {}

    def remember(self, request: Request, *, was_accepted: bool) -> None:
        """One that killed before it was accepted did so by what it compiles, with any prompt."""
        by_grammar = not was_accepted and request.is_slow_to_prepare
        mark = _of_compiled(request) if by_grammar else _of_whole(request)
        self._until[mark] = time.monotonic() + _REMEMBERED_S
        if len(self._until) > _MAX_REMEMBERED:
            del self._until[next(iter(self._until))]

    def check(self, requests: Sequence[Request]) -> None:
        now = time.monotonic()
        self._until = {mark: until for mark, until in self._until.items() if until > now}
        if self._until and self._until.keys() & {
            _of_compiled(requests[0]),
            *map(_of_whole, requests),
        }:
            raise InvalidRequest("the same request has brought down several replicas; change it")


def _of_whole(request: Request) -> bytes:
    options = request.options.model_copy(update=dict.fromkeys(_INCIDENTAL))
    return _mark(request, options, array("i", request.prompt_ids).tobytes())


def _of_compiled(request: Request) -> bytes:
    compiled = {name: value for name, value, _ in request.options.in_use(Compiled)}
    if shape := request.options.structured_output:
        compiled = {"structured_output": shape}
    tools = request.reply_plan.tools if request.reply_plan and request.is_constrained else ()
    return _mark(request, Options.model_construct(**compiled), f"compiled {tools}".encode())


def _mark(request: Request, options: Options, rest: bytes) -> bytes:
    return blake2b(f"{request.share.tenant}/{options.to_json()}".encode() + rest).digest()
