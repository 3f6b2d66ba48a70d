"""Faults that can be found in a moment, before Ray starts or anything is loaded."""

import errno
import socket
from contextlib import ExitStack

from shoal.cluster.config import Config
from shoal.engine.errors import SetupError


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


def check_files(config: Config) -> None:
    for key in ("tls_cert", "tls_key"):
        path = getattr(config, key)
        if path is not None and not path.is_file():
            raise SetupError(f"{key}: {str(path)!r} is not a file")


def check_gpus(config: Config, found: int) -> None:
    needed = config.tensor_parallel * max(config.min_replicas, 1)
    if found < needed:
        raise SetupError(
            f"{needed} GPU(s) are needed (replicas x tensor_parallel), and {found} were found; "
            "lower --replicas or --tensor-parallel, or use --device cpu"
        )
