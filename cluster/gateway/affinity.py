"""Which replicas may run a stream. In an update or a redeploy, two sets of weights serve a name."""

from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.gateway.stream import CallStream
from shoal.engine.errors import InvalidRequest, ShoalError, Unavailable


def eligible(stream: CallStream, links: list[ReplicaLink]) -> list[ReplicaLink]:
    """Those with the stream's weights and, if there are any, with its arithmetic too."""
    own, ready = stream.fingerprint, [link for link in links if link.ready]
    if own is None or not stream.has_begun:
        current = [link for link in ready if not link.is_outdated] or ready
        return _equal(stream, current) or current
    suited = [link for link in links if stream.suits(link.fingerprint)]
    best = _equal(stream, suited) or suited
    return [link for link in best if link.ready] or best


def _equal(stream: CallStream, links: list[ReplicaLink]) -> list[ReplicaLink]:
    own = stream.fingerprint
    return [link for link in links if own and stream.fingerprint_on(link.fingerprint) == own]


def stranded(stream: CallStream) -> ShoalError:
    reason = "the model that began this answer has been replaced; send the request again"
    if stream.was_resumed:  # a client would retry `Unavailable` with the same `resume`
        return InvalidRequest(f"resume.system_fingerprint: {reason}, with no resume")
    return Unavailable(reason)
