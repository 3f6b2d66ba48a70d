"""One soak: start the cluster, learn the answers, then deal out faults under traffic."""

import asyncio
import itertools
import random
import signal
import sys
import time
import traceback
from functools import partial

from benchmarks.soak import faults, workload
from benchmarks.soak.tally import Tally
from benchmarks.soak.testbed import DISK, Testbed
from shoal.cluster.background import in_background
from tests.cluster import plugins
from tests.cluster.servers import PATIENCE_S

SETTINGS = {
    "model": str(workload.MODEL),
    "adapters": {"tuned": str(workload.ADAPTER)},
    "device": "cpu",
    "dtype": "float32",
    "replicas": 2,
    "prefill_replicas": 1,
    "prefill_threshold": 256,
    "logits_processors": plugins.REGISTERED,
    "reasoning_format": "think",
    # So small that prefixes are evicted from each tier in turn, and requests are preempted.
    "num_blocks": 192,
    "max_model_len": 1024,
    "max_batch_tokens": 128,
    "kv_offload": {"memory": "2MiB", "disk": "24MiB", "path": str(DISK)},
    "stall_timeout_s": 5,
    "drain_timeout_s": 2,
}
# No fault of the short soak waits for a time-out, so none is short enough for a busy host to reach.
SHORT = ("link-blinks", "files-damaged", "last-rank-killed", "head-lost", "drained")
_SHORT_SETTINGS = {"stall_timeout_s": 60}
# The other features need a certain fault, or run only where they are timed to be faster.
_ALWAYS_RUN = ("cached_tokens", "bytes from prefill replicas", "answers with the adapter")
_QUESTIONS = 72
_FAULT_S = 2 * PATIENCE_S


def run(arguments):
    """Returns whether it passed."""
    names = arguments.only or (SHORT if arguments.short else None)
    if unknown := set(names or ()) - faults.FAULTS.keys():
        sys.exit(f"there is no fault {unknown.pop()!r}; choose from {', '.join(faults.FAULTS)}")
    deck = sum(each.copies for each in faults.FAULTS.values())
    count = arguments.faults or (len(names) if names else deck)
    dealt = itertools.cycle(names) if names else faults.deal(random.Random(arguments.seed))
    settings = SETTINGS | faults.layout_settings(arguments.layout)
    settings |= _SHORT_SETTINGS if arguments.short else {}
    testbed, tally = Testbed(settings, arguments.logs), Tally()
    testbed.on_status = tally.note_status
    reasons = []
    try:
        asyncio.run(_soak(testbed, tally, itertools.islice(dealt, count), arguments))
    except asyncio.CancelledError:
        reasons.append("it was interrupted")
    except Exception:
        traceback.print_exc()
        print(f"the last status: {testbed.last_status!r}")
        reasons.append(f"it could not go on after {tally.fault}")
    is_whole = not names and count >= deck
    reasons += tally.report(may_not_run=lambda name: not (is_whole or name in _ALWAYS_RUN))
    print(f"FAILED: {'; '.join(reasons)}" if reasons else "passed", flush=True)
    testbed.keep_logs()
    return not reasons


async def _soak(testbed, tally, names, arguments):
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    dice = random.Random(arguments.seed)
    clients = workload.Clients(workload.make_questions(dice, _QUESTIONS), dice, tally)
    scene = faults.Scene(
        testbed, clients, random.Random(dice.random()), arguments.layout, arguments.outage_s
    )
    await asyncio.gather(in_background(testbed.start), in_background(workload.save_model))
    await in_background(testbed.deploy)
    await in_background(testbed.wait_for_first_replicas)
    async with testbed.async_client() as client:
        await clients.learn_answers(client)
    for name in names:
        fault, tally.fault, started_at = faults.FAULTS[name], name, time.monotonic()
        # Unless a fault breaks connections, a client that tried again would hide a lost stream.
        client = testbed.async_client(reconnect_s=PATIENCE_S * fault.breaks_connections)
        asking = clients.asking(client, may_be_refused=fault.breaks_connections)
        async with asyncio.timeout(_FAULT_S), client, asking:
            await in_background(partial(fault.strike, scene))
        await in_background(testbed.settle)
        tally.note_recovery(scene.layout, testbed.processes(), time.monotonic() - started_at)
