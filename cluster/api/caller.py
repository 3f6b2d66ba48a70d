"""Who made a call, and so whose prefix cache and fair share it uses."""

import secrets
from dataclasses import dataclass, field

from shoal.engine.scheduling.share import ONE_SHARE, FairShare

_MAX_HEAD_START = 4096  # tokens


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str | None = None  # a name that is safe to show; None if the call needed no key
    salt: str = field(default="", repr=False)
    weight: float = 1.0
    is_operator: bool = False  # may see every tenant's metrics
    stands_alone: bool = True  # with no tenant, whether each call has a fair share of its own

    def salted(self, own_salt: str | None) -> str | None:
        return f"{self.salt}/{own_salt or ''}" if self.salt else own_salt

    def share(self, priority: int) -> FairShare:
        """For one call. With no tenants, `priority` is a head start, and a bounded one."""
        if self.tenant is not None:
            return FairShare(self.tenant, self.weight)
        if not self.stands_alone:
            return ONE_SHARE
        head_start = -_MAX_HEAD_START * priority / (abs(priority) + 1)
        return FairShare(f"/{secrets.token_hex(8)}", head_start=head_start)


ANYONE = Caller()
