"""API keys, and who may do what with them."""

import hashlib
import hmac
from collections.abc import Mapping
from typing import Literal

from shoal.cluster.api.caller import ANYONE, Caller
from shoal.cluster.api.settings import ApiSettings
from shoal.engine.errors import Unauthenticated

Access = Literal["open", "inference", "metrics", "admin"]


class Keys:
    def __init__(self, settings: ApiSettings) -> None:
        api = _holders("key", settings.api_key)
        admin = _holders("admin", settings.admin_key)
        metrics = _holders("metrics", settings.metrics_key)
        self._accepted: dict[Access, dict[bytes, Caller]] = {  # an empty one asks for no key
            "open": {},
            "inference": api and admin | api,
            "metrics": (api or metrics) and metrics | admin | api,
            "admin": admin or api,
        }

    def check(self, headers: Mapping[str, str], access: Access) -> Caller:
        """`headers` may be gRPC's metadata. Names are in lower case."""
        accepted = self._accepted[access]
        if not accepted:
            return ANYONE
        scheme, _, key = headers.get("authorization", "").strip().partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else headers.get("x-api-key", "")
        if not key:
            raise Unauthenticated(
                "an API key is needed: send the header 'authorization: Bearer KEY'"
            )
        # Digests hide the keys' lengths, and every one is compared.
        offered = _digest(key)
        matches = [who for digest, who in accepted.items() if hmac.compare_digest(offered, digest)]
        if not matches:
            raise Unauthenticated("the API key is not valid for this call")
        return matches[0]


def _holders(kind: str, keys: list[str]) -> dict[bytes, Caller]:
    return {_digest(key): Caller(f"{kind}-{number}") for number, key in enumerate(keys, 1)}


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
