"""What `shoal serve` prints for people, beside its progress."""

import json
import shlex

from shoal.cluster.api.auth import is_loopback
from shoal.cluster.config.model import Config
from shoal.cluster.terminal import printable
from shoal.cluster.transport import console


def exposure_warning(config: Config) -> str | None:
    """What to tell an operator who listens beyond loopback with no key."""
    host = config.host
    if config.ray_address and config.ingress == "proxy":
        # Their gRPC port takes no host, and they were not started by this process.
        host = "every interface (Serve's proxies)"
    if is_loopback(host) or config.needs_key:
        return None
    return (
        f"listening on {host} with NO API KEY: anyone who can reach this machine can use "
        "the model. Set --api-key or SHOAL_API_KEY."
    )


def calls_to_copy(config: Config, gateway: console.GatewayHealthy) -> str:
    host = config.host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    http = f"{'https' if config.tls_cert else 'http'}://{host}:{config.port}"
    grpc = f"{host}:{config.grpc_port}"
    key = ' -H "Authorization: Bearer $SHOAL_API_KEY"' if config.needs_key else ""
    ask: dict[str, object]
    route, ask = "completions", {"prompt": "A shoal is"}
    if gateway.can_chat:
        route, ask = "chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}
    http_body = shlex.quote(json.dumps(ask | {"max_tokens": 64}))
    grpc_body = shlex.quote(json.dumps(ask | {"options": {"max_new_tokens": 64}}))
    flags = "" if grpc == "127.0.0.1:9000" else f" --server {grpc}"
    flags += " --tls" if config.tls_cert else ""
    return "\n".join(
        [
            f"\n  {printable(gateway.model_name)} is served at {http} (HTTP) and {grpc} (gRPC)\n",
            *(_formats(gateway) if gateway.can_chat else []),
            f"  curl {http}/v1/{route} -H 'Content-Type: application/json'{key} \\",
            f"    -d {http_body}",
            f"  grpcurl{'' if config.tls_cert else ' -plaintext'}{key} -d {grpc_body} \\",
            f"    {grpc} shoal.v1.GenerationService/GenerateStream",
            f"  shoal chat{flags}" if gateway.can_chat else f"  shoal generate 'A shoal is'{flags}",
            f"  shoal status --watch{flags}\n",
        ]
    )


def _formats(gateway: console.GatewayHealthy) -> list[str]:
    return [
        f"  Tool calls: {printable(gateway.tool_format)}",
        f"  Reasoning: {printable(gateway.reasoning_format or 'none')}\n",
    ]
