"""What moving KV between replicas saves, on a real server whose replicas have one core each.

    python -m benchmarks.moving_kv peer|drain|prefill [--model NAME] [--tokens 4000]

peer     The first token after a long prefix: computed, and then fetched by the other replica.
drain    The longest pause of long streams whose replica is drained, with their KV and without.
prefill  The gaps of running streams, alone and while long prompts arrive.
"""

import argparse
import asyncio
import itertools
import random
import tempfile
import time
from contextlib import asynccontextmanager

import numpy as np
import psutil

from tests.cluster.servers import Server
from tests.cluster.traffic import until

STREAMS = 4
DICE = random.Random(0)


def prompt_of(length):
    return DICE.choices(range(100, 20000), k=length)


@asynccontextmanager
async def serving(arguments, **settings):
    settings = {"dtype": "auto", "speculation": "off", "kv_memory": "1GiB"} | settings
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(folder, arguments.model, **settings) as server,
    ):
        await until(lambda: len(server.ready_replicas()) == 2)
        cores = psutil.Process().cpu_affinity()
        for core, replica in zip(cores, server.ready_replicas(), strict=False):
            for thread in psutil.Process(replica.ranks[0].pid).threads():
                psutil.Process(thread.id).cpu_affinity([core])
        async with server.async_client() as client:
            await asyncio.gather(*(first_token(client, prompt_of(8)) for _ in range(4)))
            yield server, client


async def first_token(client, prompt):
    began = time.perf_counter()
    await client.generate(prompt, max_new_tokens=1)
    return time.perf_counter() - began


async def note_tokens(client, prompt, times, count):
    async for _ in client.stream(prompt, max_new_tokens=count, ignore_eos=True):
        times.append(time.perf_counter())


def gaps_of(streams):
    return np.concatenate([np.diff(times) for times in streams])


async def peer(arguments):
    async with serving(arguments, replicas=2, routing="round-robin") as (server, client):
        prefix = prompt_of(arguments.tokens)
        computed = await first_token(client, [*prefix, 1])
        await asyncio.sleep(1)  # for the router to hear of it
        fetched = await first_token(client, [*prefix, 2])
        tokens = sum(replica.fetched_tokens for replica in server.ready_replicas())
    print(f"computed {computed:.2f} s; {tokens} tokens fetched {fetched:.3f} s", end="; ")
    print(f"{computed / fetched:.1f} times sooner")


async def longest_pause(arguments, prefix_caching):
    settings = {"replicas": 2, "routing": "round-robin", "prefix_caching": prefix_caching}
    async with serving(arguments, **settings) as (server, client):
        streams = [[] for _ in range(STREAMS)]
        prompts = [prompt_of(arguments.tokens) for _ in streams]
        calls = [
            asyncio.create_task(note_tokens(client, prompt, times, 2000))
            for prompt, times in zip(prompts, streams, strict=True)
        ]
        await until(lambda: all(len(times) > 10 for times in streams), 600)
        for times in streams:
            del times[:-1]
        drained = server.ready_replicas()[0].id
        await client.drain_replica(drained)
        while drained in [each.id for each in (await asyncio.to_thread(server.status)).replicas]:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        counts = [len(times) + 20 for times in streams]
        await until(lambda: all(map(int.__gt__, map(len, streams), counts)), 600)
        for call in calls:
            call.cancel()
        return gaps_of(streams).max()


async def drain(arguments):
    moved, computed = [await longest_pause(arguments, caching) for caching in (True, False)]
    print(f"longest pause: with KV {moved:.2f} s, computed again {computed:.2f} s")


async def prefill(arguments):
    async with serving(arguments, prefill_replicas=1) as (server, client):

        async def long_prompts():
            while True:
                await first_token(client, prompt_of(arguments.tokens))

        gaps = {False: [], True: []}
        for is_disturbed in itertools.islice(itertools.cycle(gaps), 6):
            streams = [[] for _ in range(STREAMS)]
            others = [asyncio.create_task(long_prompts()) for _ in range(is_disturbed)]
            await asyncio.gather(*(note_tokens(client, prompt_of(64), t, 800) for t in streams))
            for other in others:
                other.cancel()
            gaps[is_disturbed].append(gaps_of([times[5:] for times in streams]))
        served = {replica.role: replica.served for replica in server.ready_replicas()}
    p99s = []
    for is_disturbed, parts in gaps.items():
        p50, p99, most = np.percentile(np.concatenate(parts), [50, 99, 100]) * 1000
        name = f"beside {served['prefill']} long prompts" if is_disturbed else "undisturbed"
        print(f"{name}: gap p50 {p50:.1f} ms, p99 {p99:.1f} ms, longest {most:.1f} ms")
        p99s.append(p99)
    print(f"p99 is {p99s[1] / p99s[0]:.2f} times as long")


def main():
    parts = {part.__name__: part for part in (peer, drain, prefill)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=4000)
    arguments = parser.parse_args()
    asyncio.run(parts[arguments.part](arguments))


if __name__ == "__main__":
    main()
