"""Telling a request that kills replicas from the requests that were beside it.

Every request on a lost replica gains suspicion. A suspect next runs alone, on a replica that has
been emptied for it. If it gets some way there it rejoins the others. If it kills on, it fails.
"""

from shoal.cluster.gateway.stream import Attempt, Ticket

_SUSPECT_AT = 3
_GUILTY_AT = 4  # never one loss alone: that replica may have been broken already
_TRIAL_TOKENS = 8


def blame(ticket: Ticket, attempt: Attempt, *, alone: bool) -> bool:
    """Charge a request with the loss of its replica. Return whether it must fail."""
    # Resumed at the token that kills, a request makes no progress. A bystander usually does.
    weight = 2 if attempt.accepted and not attempt.has_output else 1
    ticket.suspicion += weight
    ticket.guilt += weight if alone else 0
    ticket.is_suspect = ticket.suspicion >= _SUSPECT_AT
    return ticket.guilt >= _GUILTY_AT


def has_passed_trial(ticket: Ticket, attempt: Attempt) -> bool:
    """Each further loss doubles the trial, which catches a request that kills now and then."""
    tokens = _TRIAL_TOKENS << (ticket.suspicion - _SUSPECT_AT)
    return attempt.tokens >= tokens * ticket.request.options.num_choices
