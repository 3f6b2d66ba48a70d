"""Telling a request that kills replicas from the requests that were beside it.

Every request on a lost replica gains suspicion. A suspect next runs alone, on a replica that has
been emptied for it. If it gets some way there it rejoins the others. If it kills on, it fails.
"""

from shoal.cluster.gateway.stream import Attempt, TrackedRequest

_SUSPECT_AT = 3
_GUILTY_AT = 4  # never one loss alone: that replica may have been broken already
_TRIAL_TOKENS = 8


def blame(tracked: TrackedRequest, attempt: Attempt, *, alone: bool) -> bool:
    """Charge a request with the loss of its replica. Return whether it must fail."""
    # Resumed at the token that kills, a request makes no progress. A bystander usually does.
    weight = 2 if attempt.accepted and not attempt.has_output else 1
    tracked.suspicion += weight
    tracked.guilt += weight if alone else 0
    tracked.is_suspect = tracked.suspicion >= _SUSPECT_AT
    return tracked.guilt >= _GUILTY_AT


def has_passed_trial(tracked: TrackedRequest, attempt: Attempt) -> bool:
    """Each further loss doubles the trial, which catches a request that kills now and then."""
    tokens = _TRIAL_TOKENS << (tracked.suspicion - _SUSPECT_AT)
    return attempt.tokens >= tokens * tracked.request.options.num_choices
