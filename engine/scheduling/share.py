"""Whose a request is, as far as a replica needs to know."""

from typing import NamedTuple


class FairShare(NamedTuple):
    """Requests of one name divide one fair share of a replica."""

    name: str = ""
    weight: float = 1.0
    head_start: float = 0.0  # in tokens, when prompts wait


ONE_SHARE = FairShare()
