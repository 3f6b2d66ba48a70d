"""Mixed requests with random cancels against a real server, while its processes are killed.

    python -m benchmarks.soak [--requests 2000] [--faults 20] [--tensor-parallel 2] [--model NAME]

Every answer must equal the one that the same request got before the first fault. The exit status
is 1 if a request was lost or changed, or if memory grew. Blocks and bookings must all be free after
each fault. Without --model it serves a tiny random Llama, so that the cluster is what is tested.
"""

import argparse
import asyncio
import itertools
import random
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import aclosing
from pathlib import Path

import psutil

from shoal.engine.errors import ShoalError
from tests.cluster.servers import Server
from tests.cluster.traffic import KINDS, summary

CLIENTS = 24
DISTINCT_REQUESTS = 96
CANCELLED_SHARE = 0.15
STALL_TIMEOUT_S = 5
MAX_GROWTH_MIB = 64


def strike(server, fault, dice):
    target, blow = fault
    replicas = server.ready_replicas()
    busiest = max(replicas, key=lambda replica: replica.running)
    if blow == "drain":
        with server.client() as client:
            client.drain_replica(busiest.id)
        return
    pids = {
        "rank 0": [busiest.ranks[0].pid],
        "last rank": [busiest.ranks[-1].pid],
        "router": [server.status().router.pid],
        "every replica": [dice.choice(replica.ranks).pid for replica in replicas],
    }
    for pid in pids[target]:
        getattr(psutil.Process(pid), blow)()


FAULTS = [
    ("rank 0", "kill"),
    ("router", "kill"),
    ("last rank", "kill"),
    ("replica", "drain"),
    ("rank 0", "suspend"),
    ("router", "suspend"),
    ("last rank", "suspend"),
    ("every replica", "kill"),
]


def make_requests(dice):
    prefixes = [[dice.randrange(3, 259) for _ in range(64)] for _ in range(4)]
    requests = []
    for seed, (kind, options) in zip(range(DISTINCT_REQUESTS), itertools.cycle(KINDS.items())):
        prompt = dice.choice(prefixes)[: dice.randrange(65)]
        prompt += [dice.randrange(3, 259) for _ in range(dice.randrange(1, 40))]
        options = options | {"seed": seed, "max_new_tokens": dice.randrange(8, 48)}
        requests.append((kind, prompt, options))
    return requests


class Soak:
    def __init__(self, server, client, seed):
        self.server, self.client, self.dice = server, client, random.Random(seed)
        self.requests = make_requests(self.dice)
        self.slots = asyncio.Semaphore(CLIENTS)
        self.outcomes = Counter()
        self.pauses = defaultdict(float)
        self.expected = []

    async def ask(self, index, fault=None, cancel_after=None):
        _, prompt, options = self.requests[index]
        deltas = []
        async with self.slots, aclosing(self.client.stream(prompt, **options)) as stream:
            heard_at = None
            async for reply in stream:
                now = time.monotonic()
                self.pauses[fault] = max(self.pauses[fault], now - (heard_at or now))
                heard_at = now
                deltas.append(reply)
                if len(deltas) == cancel_after:
                    return None
        return summary(deltas)

    async def check(self, fault):
        index = self.dice.randrange(len(self.requests))
        cancels = self.dice.random() < CANCELLED_SHARE
        try:
            answer = await self.ask(index, fault, self.dice.randrange(1, 8) if cancels else None)
            same = answer == self.expected[index]
            outcome = "cancelled" if answer is None else "same" if same else "changed"
        except ShoalError as error:
            answer, outcome = error, "lost"
        if outcome in ("changed", "lost"):
            print(f"{outcome}: {self.requests[index][0]} request {index}: {answer!r:.300}")
        self.outcomes[outcome] += 1

    async def round(self, fault, count):
        calls = [asyncio.create_task(self.check(fault)) for _ in range(count)]
        await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        before = self.server.status()
        await asyncio.to_thread(strike, self.server, fault, self.dice)
        await asyncio.gather(*calls)
        while True:  # a frozen process that had no work is not replaced at once
            after = await asyncio.to_thread(self.server.wait_until_at_rest, 2)
            if process_ids(after) != process_ids(before):
                return
            await asyncio.gather(*(self.ask(index, fault) for index in range(4)))


def process_ids(status):
    return {status.router.pid, *(replica.ranks[0].pid for replica in status.replicas)}


def memory_mib(server):
    return sum(process.memory_info().rss for process in server.processes()) / 2**20


async def run(server, arguments):
    async with server.async_client() as client:
        soak = Soak(server, client, arguments.seed)
        soak.expected = await asyncio.gather(*map(soak.ask, range(DISTINCT_REQUESTS)))
        memory = []
        for number, fault in zip(range(arguments.faults), itertools.cycle(FAULTS)):
            left = arguments.requests - soak.outcomes.total()
            await soak.round(fault, max(left // (arguments.faults - number), 1))
            memory.append(memory_mib(server))
            print(f"{number + 1:3} {fault[1]:8}{fault[0]:14}{memory[-1]:6.0f} MiB", flush=True)

    print(", ".join(f"{count} {outcome}" for outcome, count in soak.outcomes.most_common()))
    print("longest pause within a stream:")
    for fault, pause_s in soak.pauses.items():
        print(f"  {' '.join(reversed(fault or ['no fault'])):22}{pause_s:6.2f} s")
    half = len(memory) // 2
    growth = max(memory[half:]) - max(memory[:half] or memory)
    print(f"peak memory of the second half, less that of the first: {growth:+.0f} MiB")
    return not (soak.outcomes["lost"] or soak.outcomes["changed"] or growth > MAX_GROWTH_MIB)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--tensor-parallel", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model or Path(folder) / "tiny"
        if arguments.model is None:
            from tests.models import save_tiny_model

            save_tiny_model(model)
        with Server(
            folder,
            model,
            dtype="auto",
            replicas=2,
            tensor_parallel=arguments.tensor_parallel,
            num_blocks=128,  # few enough that requests are preempted too
            max_batch_tokens=64,
            stall_timeout_s=STALL_TIMEOUT_S,
        ) as server:
            passed = asyncio.run(run(server, arguments))
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
