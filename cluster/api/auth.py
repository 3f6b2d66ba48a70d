"""API keys, and who may do what with them."""

import hashlib
import hmac
from collections.abc import Mapping
from typing import Literal

from shoal.cluster.api.settings import ApiSettings
from shoal.engine.errors import Unauthenticated

Access = Literal["open", "inference", "metrics", "admin"]


class Keys:
    def __init__(self, settings: ApiSettings) -> None:
        api, admin, metrics = settings.api_key, settings.admin_key, settings.metrics_key
        accepted: dict[Access, list[str]] = {  # an empty list asks for no key
            "open": [],
            "inference": api and api + admin,
            "metrics": (api or metrics) and api + admin + metrics,
            "admin": admin or api,
        }
        self._digests = {access: list(map(_digest, keys)) for access, keys in accepted.items()}

    def check(self, headers: Mapping[str, str], access: Access) -> None:
        """`headers` may be gRPC's metadata. Names are in lower case."""
        digests = self._digests[access]
        if not digests:
            return
        scheme, _, key = headers.get("authorization", "").strip().partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        if not key:
            raise Unauthenticated(
                "an API key is needed: send the header 'authorization: Bearer KEY'"
            )
        # Digests hide the keys' lengths, and every one is compared.
        offered = _digest(key)
        if not sum(hmac.compare_digest(offered, digest) for digest in digests):
            raise Unauthenticated("the API key is not valid for this call")


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
