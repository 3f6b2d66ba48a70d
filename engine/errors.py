"""The errors that Shoal reports. Each message is one line, fit to show to whoever caused it."""

from typing import ClassVar

__all__ = [
    "Cancelled",
    "DeadlineExceeded",
    "Forbidden",
    "InvalidRequest",
    "NotFound",
    "Overloaded",
    "SetupError",
    "ShoalError",
    "Unauthenticated",
    "Unavailable",
]


class ShoalError(Exception):
    """Base of every error. `code` is the name of the gRPC status that carries it."""

    code: ClassVar[str] = "INTERNAL"
    http_status: ClassVar[int] = 500


class InvalidRequest(ShoalError, ValueError):
    """The request cannot be served as written."""

    code = "INVALID_ARGUMENT"
    http_status = 400


class Unauthenticated(ShoalError):
    """The API key is missing or wrong."""

    code = "UNAUTHENTICATED"
    http_status = 401


class Forbidden(ShoalError):
    """The call may not be made from where it came."""

    code = "PERMISSION_DENIED"
    http_status = 403


class NotFound(ShoalError):
    """The request names a model or replica that is not here."""

    code = "NOT_FOUND"
    http_status = 404


class Overloaded(ShoalError):
    """A queue is full, or a tenant is at its limit. The same request may succeed later."""

    code = "RESOURCE_EXHAUSTED"
    http_status = 429

    def __init__(self, message: str = "", retry_after_s: int = 1) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class Cancelled(ShoalError):
    """The caller gave the request up."""

    code = "CANCELLED"
    http_status = 499


class Unavailable(ShoalError):
    """Nothing can run the request now. The same request may succeed later."""

    code = "UNAVAILABLE"
    http_status = 503


class DeadlineExceeded(ShoalError, TimeoutError):
    """The caller's deadline passed."""

    code = "DEADLINE_EXCEEDED"
    http_status = 504


class SetupError(ShoalError, ValueError):
    """The settings or the model cannot work. Trying again will not help."""

    code = "FAILED_PRECONDITION"


class ModelFailed(SetupError):
    """One of a server's models could not be loaded. The server goes on trying, but slowly."""

    http_status = 503


# Taken now, so that a caller's own subclass is never raised in place of one of these.
_BY_CODE = {kind.code: kind for kind in ShoalError.__subclasses__()}


def error_for(code: str, message: str) -> ShoalError:
    """Rebuild an error that crossed a process boundary."""
    return _BY_CODE.get(code, ShoalError)(message)
