"""Fetches an image from one of the hosts that the operator has listed, and from no other."""

from collections.abc import Collection

from yarl import URL

from shoal.cluster.api.limits import at_most
from shoal.cluster.api.settings import Limits
from shoal.engine.errors import InvalidRequest

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 3


def listed_url(address: str, hosts: Collection[str], base: URL | None = None) -> URL:
    """Checked as the very object that the client is given. A bare host means the usual ports."""
    if not hosts:
        raise InvalidRequest(
            "this server fetches no images; send it as a data: URL, or have the operator list its "
            "host in image_hosts"
        )
    try:
        url = URL(address) if base is None else base.join(URL(address))
        allowed = {(own.raw_host, own.port) for own in (URL(f"{url.scheme}://{h}") for h in hosts)}
        is_listed = url.scheme in ("http", "https") and (url.raw_host, url.port) in allowed
    except ValueError:
        raise InvalidRequest("its URL is not valid") from None
    if not is_listed:
        which = "its host" if base is None else "it is redirected to a host that"
        raise InvalidRequest(f"{which} is not one of the server's image_hosts")
    return url


async def fetch(address: str, hosts: Collection[str], limits: Limits) -> bytes:
    """The caller bounds the time. No proxy, cookie or credential of the server's is used."""
    import aiohttp

    url, headers = listed_url(address, hosts), {"accept": "image/*", "accept-encoding": "identity"}
    try:
        async with aiohttp.ClientSession(headers=headers, auto_decompress=False) as session:
            for _ in range(1 + _MOST_REDIRECTS):
                async with session.get(url, allow_redirects=False) as reply:
                    if reply.status in _REDIRECTS and "location" in reply.headers:
                        url = listed_url(reply.headers["location"], hosts, url)
                        continue
                    if reply.status != 200:
                        raise InvalidRequest(f"its host answered with status {reply.status}")
                    data = bytearray()
                    async for piece in reply.content.iter_any():
                        data += piece
                        size = max(len(data), reply.content_length or 0)
                        at_most(size, "bytes", "its file", limits, "max_image_size")
                    return bytes(data)
    except (aiohttp.ClientError, ValueError) as error:
        if isinstance(error, InvalidRequest):
            raise
        raise InvalidRequest(f"it could not be fetched ({type(error).__name__})") from None
    raise InvalidRequest(f"it is redirected more than {_MOST_REDIRECTS} times")
