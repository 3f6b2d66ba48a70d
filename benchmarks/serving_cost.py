"""What a running `shoal serve` costs beside the model: its CPU, idle and loaded.

    python -m benchmarks.serving_cost [--model NAME] [--threads N]

Serving CPU is that of every thread in the process tree but the ones that compute, which are the
replica's busiest. They also encode and send each step's one message. Linux only.
"""

import argparse
import asyncio
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from shoal.worker.devices.host import host_cores
from tests.cluster.servers import Server
from tests.cluster.traffic import async_http

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
IDLE_S = 10
TOKENS = 128


def thread_seconds(server):
    used = {}
    for process in server.processes():
        for thread in Path(f"/proc/{process.pid}/task").iterdir():
            with suppress(OSError):
                nanoseconds = int((thread / "schedstat").read_text().split()[0])
                used[process.pid, thread.name] = nanoseconds / 1e9
    return used


def spent_since(server, before):
    return {key: now - before.get(key, 0) for key, now in thread_seconds(server).items()}


async def stream(server, clients, requests_each):
    async def client(http, number):
        for turn in range(requests_each):
            body = {"prompt": [5 + number, 5 + turn] * 16, "max_tokens": TOKENS, "temperature": 0}
            reply = await http.post(
                "/v1/completions", json=body | {"ignore_eos": True, "stream": True}
            )
            reply.raise_for_status()

    async with async_http(server) as http:
        await asyncio.gather(*(client(http, number) for number in range(clients)))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--threads", type=int, default=host_cores())
    arguments = parser.parse_args()
    threads = {"SHOAL_THREADS": str(arguments.threads)}
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, arguments.model, threads, dtype="auto") as server,
    ):
        replica_pid = server.status().replicas[0].ranks[0].pid
        asyncio.run(stream(server, 4, 1))
        before = thread_seconds(server)
        time.sleep(IDLE_S)
        idle = sum(spent_since(server, before).values()) / IDLE_S
        print(f"idle: {idle:.1%} of a core")
        for clients, requests_each in ((1, 4), (32, 2)):
            before, started_at = thread_seconds(server), time.monotonic()
            asyncio.run(stream(server, clients, requests_each))
            spent, wall_s = spent_since(server, before), time.monotonic() - started_at
            in_replica = sorted(used for (pid, _), used in spent.items() if pid == replica_pid)
            serving_s = sum(spent.values()) - sum(in_replica[-arguments.threads :])
            tokens = clients * requests_each * TOKENS
            print(
                f"{clients:2} streams, {tokens / wall_s:4.0f} tokens/s: serving takes "
                f"{(serving_s - idle * wall_s) / tokens * 1e3:.3f} ms of CPU per token, or "
                f"{serving_s / tokens * 1e3:.3f} with the idle work"
            )


if __name__ == "__main__":
    main()
