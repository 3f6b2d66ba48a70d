"""How soon `shoal serve` is ready, how soon a replica is back, and the memory that it holds.

    python -m benchmarks.start [MODEL] [--rounds 3]

Each time ends with the first token of a request. The model is on disk. Linux only.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import suppress

import psutil

from shoal.worker.devices.host import host_cores
from tests.cluster.servers import Server, wait_for

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def seconds_to_a_token(server, since):
    server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).raise_for_status()
    return time.monotonic() - since


def footprint(server):
    """Proportional set sizes divide a page among the processes that share it, so they add up."""
    totals = defaultdict(float)
    for process in server.processes():
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            totals["memory (PSS), MiB"] += memory.pss / 2**20
            totals["resident sizes added, shared pages in each, MiB"] += memory.rss / 2**20
            totals["CPU until ready, s"] += sum(process.cpu_times()[:2])
    return totals


def measure(model):
    environment = {"SHOAL_THREADS": str(host_cores()), "HF_HUB_OFFLINE": "1"}
    settings = {"dtype": "auto", "replicas": "0:1", "autoscaling": {"downscale_delay_s": 5}}
    started_at = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, model, environment, **settings) as server,
    ):
        figures = {"ready, s": seconds_to_a_token(server, started_at), **footprint(server)}
        [replica] = server.ready_replicas()
        psutil.Process(replica.ranks[0].pid).kill()
        figures["a lost replica is back, s"] = seconds_to_a_token(server, time.monotonic())
        [replica] = server.ready_replicas()
        wait_for(lambda: not psutil.pid_exists(replica.ranks[0].pid), "it to scale to zero")
        figures["a replica from zero, s"] = seconds_to_a_token(server, time.monotonic())
    return figures


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", nargs="?", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = [measure(arguments.model) for _ in range(arguments.rounds)]
    for name in rounds[0]:
        print(f"{statistics.median(figures[name] for figures in rounds):8.1f}  {name}")


if __name__ == "__main__":
    main()
