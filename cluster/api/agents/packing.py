"""Reasoning in the opaque field that clients send back, so that the server need keep nothing.

It is encoded, not encrypted: a client may read its reasoning, and write any history, anyway.
"""

import base64

_MARK = "shoal1."


def pack_reasoning(text: str) -> str:
    return _MARK + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: str) -> str | None:
    """None if another server made it."""
    if not packed.startswith(_MARK):
        return None
    try:
        return base64.b64decode(packed.removeprefix(_MARK), validate=True).decode()
    except ValueError:
        return None
