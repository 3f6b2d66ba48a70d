"""How one caller reaches the Hub. It is no setting, as those travel to other processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class HubAccess:
    """The fields are named as the Hub's client takes them."""

    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | None = None
    local_files_only: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """To all that this thread fetches meanwhile: the model, its tokenizer and assistants."""
        before = _current.set(self)
        try:
            yield
        finally:
            _current.reset(before)


_current: ContextVar[HubAccess] = ContextVar("hub_access")


def hub_access() -> HubAccess:
    return _current.get(HubAccess())
