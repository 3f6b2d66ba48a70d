"""Faults that can be found in a moment, before Ray starts or anything is loaded."""

import errno
import math
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shoal.cluster.config.model import Config
from shoal.cluster.terminal import complain
from shoal.engine.errors import SetupError


@contextmanager
def chosen_ports(config: Config, *, may_be_taken: bool = False) -> Iterator[Config]:
    """As `claim_ports`, but gRPC gives way unless it was told its port, since vLLM has only one."""
    if may_be_taken or "grpc_port" in config.model_fields_set:
        yield claim_ports(config, may_be_taken=may_be_taken)
        return
    with ExitStack() as held:
        try:
            chosen = claim_ports(config)
            if sys.platform == "linux":
                # Servers that start together all find the port free. Only one can have this name.
                token = held.enter_context(socket.socket(socket.AF_UNIX))
                token.bind(f"\0shoal {config.host[:64]}:{config.grpc_port}")
        except (SetupError, OSError):
            chosen = claim_ports(config.model_copy(update={"grpc_port": 0}))
            complain(
                f"note: port {config.grpc_port} is in use, so gRPC takes {chosen.grpc_port}; "
                "--grpc-port chooses one"
            )
        yield chosen


def claim_ports(config: Config, *, may_be_taken: bool = False) -> Config:
    """Check both ports, and turn a 0 into a free one, which a restarted gateway then keeps."""
    if config.port == config.grpc_port != 0:
        raise SetupError(f"--port and --grpc-port are both {config.port}; each needs its own")
    ports = {"port": config.port, "grpc_port": config.grpc_port}
    with ExitStack() as held:
        for key, port in ports.items():
            try:
                family, *_, address = socket.getaddrinfo(config.host.strip("[]"), port)[0]
                probe = held.enter_context(socket.create_server(address[:2], family=family))
                ports[key] = probe.getsockname()[1]
            except (OSError, UnicodeError) as error:
                flag = f"--{key.replace('_', '-')}"
                if getattr(error, "errno", None) != errno.EADDRINUSE:
                    reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
                    raise SetupError(f"cannot listen on {config.host}:{port}: {reason}") from None
                if not may_be_taken:
                    raise SetupError(
                        f"port {port} is in use on {config.host}; choose another with {flag}"
                    ) from None
    return config.model_copy(update=ports)


@contextmanager
def reserve_ports(config: Config) -> Iterator[None]:
    """Keep the kernel from giving either port to one of Ray's listeners before a gateway binds it.

    Linux lets a gateway, or the embedded Ray's proxy, bind beside a socket that does not listen.
    Another cluster's proxy might not.
    """
    can_share = sys.platform == "linux" and (
        config.ingress != "proxy" or config.ray_address is None
    )
    with ExitStack() as held:
        for port in (config.port, config.grpc_port) if can_share else ():
            with suppress(OSError):
                family, *_, address = socket.getaddrinfo(config.host.strip("[]"), port)[0]
                keeper = held.enter_context(socket.socket(family))
                keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                keeper.bind(address)
        yield


def read_files(config: Config) -> Config:
    """Check the model and the files that settings name. Small ones go into the config itself."""
    from shoal.cluster.api.defaults import read_generation_defaults
    from shoal.cluster.api.model import read_chat_template
    from shoal.cluster.config.adapted import with_own_adapter
    from shoal.worker.loading.text_files import TextFiles, fetch_model

    if config.tls_cert is not None and not config.listed_as:
        from shoal.cluster.api.servers import check_tls

        check_tls(config)
    if config.models:
        return config
    if not config.listed_as:
        config = with_own_adapter(config)
    template = read_chat_template(config.chat_template)
    inlined: dict[str, object] = {
        "generation_defaults": read_generation_defaults(config.generation_defaults)
    }
    if template and ("{{" in template or "{%" in template):
        inlined["chat_template"] = template
    TextFiles(config, fetch_model(config, weights=False))
    return config.model_copy(update=inlined)


def check_gpus(config: Config, found: int) -> None:
    part = min(config.rank_resources.get("GPU", 1), 1) if config.listed_as else 1
    needed = math.ceil(part * config.num_ranks * config.first_replicas)
    if found < needed:
        raise SetupError(
            f"{needed} GPU(s) are needed (replicas x tensor_parallel x pipeline_parallel), and "
            f"{found} were found; lower --replicas, --tensor-parallel or --pipeline-parallel, or "
            "use --device cpu"
        )
