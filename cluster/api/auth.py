"""API keys, and who may do what with them."""

import hashlib
import hmac
from collections.abc import Mapping
from ipaddress import ip_address
from typing import Literal
from urllib.parse import urlsplit

from shoal.cluster.api.caller import Caller
from shoal.cluster.api.settings import ApiSettings
from shoal.engine.errors import Forbidden, Unauthenticated

Access = Literal["open", "inference", "metrics", "admin"]

_RELAY_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


class Keys:
    def __init__(self, settings: ApiSettings) -> None:
        api = _holders("key", settings.api_key)
        for name, tenant in settings.tenants.items():
            caller = Caller(name, f"tenant {name}", tenant.weight)
            api |= dict.fromkeys(map(_digest, tenant.api_key), caller)
        admin = _holders("admin", settings.admin_key)
        metrics = _holders("metrics", settings.metrics_key)
        self._accepted: dict[Access, dict[bytes, Caller]] = {  # an empty one asks for no key
            "open": {},
            "inference": api and admin | api,
            "metrics": (api or metrics) and api | metrics | admin,
            "admin": admin,
        }
        self._has_any = bool(api or admin or metrics)
        # An operator who chose another policy wants it to order every call.
        self._anyone = Caller(stands_alone=getattr(settings, "scheduler", "fifo") == "fifo")

    def check(self, headers: Mapping[str, str], access: Access, peer: str = "") -> Caller:
        """`headers` may be gRPC's metadata. Names are in lower case. `peer` is an IP address."""
        accepted = self._accepted[access]
        if not accepted:
            if access == "admin":
                self._check_keyless_change(headers, peer)
            return self._anyone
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
            needed = "; changing the server needs an admin_key" if access == "admin" else ""
            raise Unauthenticated(f"the API key is not valid for this call{needed}")
        return matches[0]

    def _check_keyless_change(self, headers: Mapping[str, str], peer: str) -> None:
        if self._has_any:
            raise Unauthenticated("changing this server needs an admin_key, and it has none")
        if not is_loopback(peer) or any(name in headers for name in _RELAY_HEADERS):
            raise Forbidden("with no admin_key, only this machine may change the server")
        if _is_from_another_site(headers):
            raise Forbidden("a web page of another origin may not change the server")


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_from_another_site(headers: Mapping[str, str]) -> bool:
    if headers.get("sec-fetch-site", "none") not in ("none", "same-origin"):
        return True
    if "origin" not in headers:
        return False
    try:
        origin = urlsplit(headers["origin"])
    except ValueError:
        return True
    # A site that points its own name at this machine sends that name as both.
    return origin.netloc != headers.get("host") or not is_loopback(origin.hostname or "")


def _holders(kind: str, keys: list[str]) -> dict[bytes, Caller]:
    """A key's cache goes with the key, and not with its place in the list."""
    return {
        _digest(key): Caller(
            f"{kind}-{number}", _digest(f"cache of {key}").hex(), is_operator=kind != "key"
        )
        for number, key in enumerate(keys, 1)
    }


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
