"""Each tenant's `max_running` and `tokens_per_minute`. Other gateways' use counts once heard of."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from shoal.cluster.api.settings import Tenant
from shoal.engine.errors import InvalidRequest, Overloaded


class TenantUse(NamedTuple):
    """At one gateway."""

    open_sequences: int
    tokens: int  # since that gateway started


class Quotas:
    """A tenant of None is a call with no key, which is not counted."""

    def __init__(self, tenants: Mapping[str, Tenant]) -> None:
        self.open_sequences = Counter(dict.fromkeys(tenants, 0))
        self.tokens: Counter[str] = Counter()
        self._tenants = tenants
        self._elsewhere: Mapping[tuple[str, str], TenantUse] = {}  # by gateway and tenant
        self._debts: dict[str, tuple[float, float]] = {}  # tokens not yet paid off, and as of when

    def open(self, name: str | None, num_sequences: int) -> None:
        """Count a call's sequences until `close`, or refuse it."""
        if name is None:
            return
        tenant = self._tenants.get(name)
        if most := tenant and tenant.max_running:
            if num_sequences > most:
                raise InvalidRequest(
                    f"n: {num_sequences} sequences are over this tenant's max_running of {most}"
                )
            others = sum(u.open_sequences for (_, t), u in self._elsewhere.items() if t == name)
            if self.open_sequences[name] + others + num_sequences > most:
                raise Overloaded(f"this tenant has reached its max_running of {most} sequences")
        # With less than a second's worth left, a stream of calls would each get in on a few tokens.
        if (rate := tenant and tenant.tokens_per_minute) and (
            over := self.borrow(name, 0) - rate * 59 / 60
        ) > 0:
            message = f"this tenant has used its tokens_per_minute of {rate}"
            raise Overloaded(message, math.ceil(60 * over / rate))
        self.open_sequences[name] += num_sequences

    def close(self, name: str | None, num_sequences: int) -> None:
        if name is not None:
            self.open_sequences[name] -= num_sequences

    def spend(self, name: str | None, num_tokens: int) -> None:
        """A call that has begun is never cut short. What it overspends delays the next."""
        if name is not None:
            self.tokens[name] += num_tokens
            self.borrow(name, num_tokens)

    def hear(self, elsewhere: Mapping[tuple[str, str], TenantUse]) -> None:
        for key, use in elsewhere.items():
            self.borrow(key[1], use.tokens - self._elsewhere.get(key, use).tokens)
        self._elsewhere = elsewhere

    def borrow(self, name: str | None, num_tokens: int) -> float:
        """Add to a tenant's debt, which `tokens_per_minute` pays off, and return it."""
        tenant = self._tenants.get(name or "")
        if name is None or tenant is None or tenant.tokens_per_minute is None:
            return 0.0
        now = time.monotonic()
        debt, then = self._debts.get(name, (0.0, now))
        debt = max(debt - tenant.tokens_per_minute * (now - then) / 60, 0) + num_tokens
        self._debts[name] = debt, now
        return debt
