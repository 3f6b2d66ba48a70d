"""What the HTTP and gRPC fronts cost per streamed token, with a timer in place of the model.

    python -m benchmarks.front_cost [--streams 32] [--tokens 200]

Prints the serving process's CPU time, sockets included. Clients run in another process.
The `OTEL_*` variables switch traces on. With `--tokens 1`, the cost is that of a whole call.
"""

import argparse
import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from types import SimpleNamespace

import aiohttp
import uvloop

from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.model_table import ModelTable
from shoal.cluster.api.servers import Servers
from shoal.cluster.api.service import Service
from shoal.cluster.api.telemetry.tracing import start_tracing
from shoal.cluster.client import AsyncClient
from shoal.cluster.config.model import Config
from shoal.cluster.history import Stay
from shoal.engine.messages import Delta

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEP_S = 0.01


class TimedStream:
    moves, fingerprint = 0, None

    def __init__(self, request, step):
        self._request, self._step, self._position = request, step, 0
        now = time.monotonic()
        ran = {"queued_s": 0.0, "first_output_at": now + STEP_S / 100, "tokens": 1}
        self.history = [Stay(request.id, "timer", now, now, now, **ran)]

    def __aiter__(self):
        return self

    async def __anext__(self):
        await self._step.wait()
        self._position += 1
        reason = "length" if self._position == self._request.options.max_new_tokens else None
        return [Delta(self._request.id, 0, self._position - 1, [1000], " word", reason)]

    def close(self):
        pass


class TimerBackend:
    """Gives every stream one token per step, as a replica does."""

    healthy, max_model_len, queued = True, None, 0
    changes = SimpleNamespace(adapters={})

    def __init__(self):
        self._step = asyncio.Event()

    async def submit(self, requests, deadline=None, begun_by=None):
        return TimedStream(requests[0], self._step)

    async def run(self):
        while True:
            await asyncio.sleep(STEP_S)
            self._step.set()
            self._step.clear()


async def read_streams(route, port, streams, tokens):
    messages = [{"role": "user", "content": "Hello"}]
    source = {"messages": messages} if "chat" in route else {"prompt": "Hello"}
    async with aiohttp.ClientSession() as http, AsyncClient(f"127.0.0.1:{port}") as client:

        async def read():
            if route == "gRPC":
                await client.generate(**source, max_new_tokens=tokens)
                return
            body = source | {"max_tokens": tokens, "stream": True}
            async with http.post(f"http://127.0.0.1:{port}{route}", json=body) as reply:
                reply.raise_for_status()
                await reply.read()

        await asyncio.gather(*(read() for _ in range(streams)))


def run_clients(*arguments):
    asyncio.run(read_streams(*arguments))


async def measure(streams, tokens):
    config, backend = Config(model=MODEL, port=0, grpc_port=0, log_requests=False), TimerBackend()
    models = ModelTable([(ServedModel.load(config, without_torch=True), backend)])
    service = Service(config, models, tracing=start_tracing("benchmark", print))
    servers, timer = await Servers.start(service), asyncio.create_task(backend.run())
    loop = asyncio.get_running_loop()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as clients:
        for route in ("/v1/completions", "/v1/chat/completions", "gRPC"):
            port = servers.grpc_port if route == "gRPC" else servers.http_port
            await loop.run_in_executor(clients, run_clients, route, port, 1, 2)
            start = time.process_time()
            await loop.run_in_executor(clients, run_clients, route, port, streams, tokens)
            cost_ms = 1e3 * (time.process_time() - start) / (streams * tokens)
            print(f"{route:22} {cost_ms:.3f} ms of CPU per token")
    timer.cancel()
    await servers.stop()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--streams", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=200)
    options = parser.parse_args()
    uvloop.run(measure(options.streams, options.tokens))
