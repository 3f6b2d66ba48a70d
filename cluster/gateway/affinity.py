"""Which replicas may run a stream. During a redeploy, two sets of weights serve one name."""

from shoal.cluster.gateway.fleet import ReplicaLink
from shoal.cluster.gateway.stream import CallStream
from shoal.engine.errors import InvalidRequest, ShoalError, Unavailable


def eligible(stream: CallStream, links: list[ReplicaLink]) -> list[ReplicaLink]:
    """Those with the stream's weights and, if there are any, with its arithmetic too."""
    own = stream.fingerprint
    if equal := [link for link in links if link.fingerprint == own]:
        return equal
    if own is None or not stream.has_begun:
        return links
    return [link for link in links if link.fingerprint and link.fingerprint.model == own.model]


def stranded(stream: CallStream) -> ShoalError:
    reason = "the model that began this answer has been replaced; send the request again"
    if stream.was_resumed:  # a client would retry `Unavailable` with the same `resume`
        return InvalidRequest(f"resume.system_fingerprint: {reason}, with no resume")
    return Unavailable(reason)
