"""Exceptions as text that can be sent, to a client or to a terminal."""


def encodable(text: str) -> str:
    """`text` with no lone surrogate, which an error's message may quote and UTF-8 cannot hold."""
    return text.encode(errors="backslashreplace").decode()


def explain(error: BaseException) -> str:
    """An exception as one line."""
    text = str(error) if is_ours(error) else f"{type(error).__name__}: {error}"
    return encodable(" ".join(text.split())[:1000])


def is_ours(error: BaseException) -> bool:
    """Shoal's own messages say it all, with no type in front and no stack trace."""
    return type(error).__module__.startswith("shoal.")
