"""Who made a call."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Caller:
    tenant: str | None = None  # a name that is safe to show; None if the call needed no key


ANYONE = Caller()
