"""What `shoal serve` prints for people, beside its progress."""

import json
import shlex

from shoal.cluster.api.auth import is_loopback
from shoal.cluster.config.model import Config
from shoal.cluster.terminal import printable
from shoal.cluster.transport import console

_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "chat": ("chat/completions", {"messages": [{"role": "user", "content": "Hello!"}]}),
    "complete": ("completions", {"prompt": "A shoal is"}),
    "embed": ("embeddings", {"input": "A shoal of fish"}),
    "rerank": ("rerank", {"query": "Who swims?", "documents": ["Birds fly.", "Fish swim."]}),
}
_GRPC_EXAMPLES: dict[str, tuple[str, dict[str, object]]] = {
    "embed": ("Embed", {"texts": ["A shoal of fish"]}),
    "rerank": ("Rerank", _EXAMPLES["rerank"][1]),
}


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


def calls_to_copy(config: Config, gateway: console.GatewayHealthy | console.ModelsSettled) -> str:
    host = config.host.strip("[]")
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    http = f"{'https' if config.tls_cert else 'http'}://{host}:{config.port}"
    grpc = f"{host}:{config.grpc_port}"
    key = ' -H "Authorization: Bearer $SHOAL_API_KEY"' if config.needs_key else ""
    flags = "" if grpc == "127.0.0.1:9000" else f" --server {grpc}"
    flags += " --tls" if config.tls_cert else ""
    if isinstance(gateway, console.GatewayHealthy):
        served, tasks = printable(gateway.model_name), gateway.tasks
        notes = _formats(gateway) if "chat" in tasks else []
    else:
        served, notes = "Each of these", _model_lines(gateway.models)
        tasks = [task for model in gateway.models if not model.fault for task in model.tasks]
    lines = [f"\n  {served} is served at {http} (HTTP) and {grpc} (gRPC)\n", *notes]
    generating: str | None = next((task for task in ("chat", "complete") if task in tasks), None)
    for task, (route, body) in _EXAMPLES.items():
        if task == generating or (task in tasks and task in ("embed", "rerank")):
            body = body | ({"max_tokens": 64} if task == generating else {})
            lines += [
                f"  curl {http}/v1/{route} -H 'Content-Type: application/json'{key} \\",
                f"    -d {shlex.quote(json.dumps(body))}",
            ]
    if task := generating or next(iter(tasks), ""):
        method, message = _GRPC_EXAMPLES.get(task) or (
            "GenerateStream",
            _EXAMPLES[task][1] | {"options": {"max_new_tokens": 64}},
        )
        plain = "" if config.tls_cert else " -plaintext"
        lines += [
            f"  grpcurl{plain}{key} -d {shlex.quote(json.dumps(message))} \\",
            f"    {grpc} shoal.v1.GenerationService/{method}",
        ]
    if generating:
        command = "chat" if generating == "chat" else "generate 'A shoal is'"
        lines.append(f"  shoal {command}{flags}")
    return "\n".join([*lines, f"  shoal status --watch{flags}\n"])


def _model_lines(models: list[console.ModelLine]) -> list[str]:
    lines = []
    for model in models:
        state = ", ".join(model.tasks) if model.is_settled else "still loading"
        state = f"FAILED to load: {model.fault}" if model.fault else state
        lines.append(printable(f"    {model.name}: {state}"))
    return [*lines, ""]


def _formats(gateway: console.GatewayHealthy) -> list[str]:
    return [
        f"  Tool calls: {printable(gateway.tool_format)}",
        f"  Reasoning: {printable(gateway.reasoning_format or 'none')}\n",
    ]
