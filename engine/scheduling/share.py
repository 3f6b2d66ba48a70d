"""Whose a request is, as far as a replica needs to know."""

from typing import NamedTuple


class FairShare(NamedTuple):
    """Requests of one name divide one fair share of a replica."""

    name: str = ""  # a tenant's or, after a slash, that of one call with no key
    weight: float = 1.0
    head_start: float = 0.0  # in tokens, when prompts wait

    @property
    def tenant(self) -> str:
        return self.name.partition("/")[0]


ONE_SHARE = FairShare()
