"""The faults. Each blocks while requests flow, and returns once it has struck and been undone."""

import itertools
import os
import time
from contextlib import contextmanager, suppress
from typing import NamedTuple

import psutil

from benchmarks.soak.testbed import DISK, SEAT, WORKERS
from benchmarks.soak.workload import CROWD_FLAG
from tests.cluster.servers import is_gone, wait_for

# Ranks x stages, on one node or with a node for each rank. A redeploy goes on to the next, so two
# rank counts serve side by side for a while, and each reads what the last left on the disk.
LAYOUTS = ("2x1", "1x1", "1x2", "2x1-apart", "2x2", "1x2-apart")
BRIEF_S = 1.5  # well within stall_timeout_s
_SPARE_THREADS = 16
_TRICKLE = "400kbit"  # a long prefix then takes seconds


def layout_settings(layout):
    """Unless its ranks are apart, a replica fills a node, so that its KV leaves over a link."""
    sizes, _, is_apart = layout.partition("-")
    tensor, stages = map(int, sizes.split("x"))
    return {
        "tensor_parallel": tensor,
        "pipeline_parallel": stages,
        "ranks_per_node": 1 if is_apart else None,
        "rank_resources": {} if is_apart else {SEAT: 1 / (tensor * stages)},
    }


class Fault(NamedTuple):
    strike: object
    copies: int  # in the deck
    breaks_connections: bool  # so that clients must resume by themselves


FAULTS = {}


def fault(copies, *, breaks_connections=False):
    def register(strike):
        FAULTS[strike.__name__.replace("_", "-")] = Fault(strike, copies, breaks_connections)
        return strike

    return register


def deal(dice):
    """Deck after deck, each shuffled."""
    deck = [name for name, each in FAULTS.items() for _ in range(each.copies)]
    while True:
        yield from dice.sample(deck, len(deck))


class Scene:
    """What a fault can see and do."""

    def __init__(self, testbed, clients, dice, layout, outage_s):
        self.outage_s = outage_s
        self.testbed, self.network, self.dice, self.layout = testbed, testbed.network, dice, layout
        self.clients = clients
        self._layouts = itertools.cycle([*LAYOUTS[1:], LAYOUTS[0]])

    def next_layout(self):
        self.layout = next(layout for layout in self._layouts if layout != self.layout)
        return layout_settings(self.layout)

    def ready(self, role="decode"):
        def find():
            return [each for each in self.testbed.ready_replicas() if each.role == role]

        return wait_for(find, f"a ready {role} replica")

    def busiest(self, role="decode"):
        return max(self.ready(role), key=lambda replica: replica.running)

    def host_of(self, replica):
        return self.testbed.host_of(replica.ranks[0].pid)

    def router(self):
        return wait_for(lambda: self.testbed.status().router.pid, "a router")

    def wait_for_answers(self, count):
        goal = self.clients.answered + count
        wait_for(lambda: self.clients.answered >= goal, f"{count} more answers")

    def wait_for_transfer(self, source):
        """Until its slowed link has a queue. A drained replica may have nothing to send."""
        give_up_at = time.monotonic() + 2 * BRIEF_S
        with suppress(ProcessLookupError):
            host = self.host_of(source)
            wait_for(lambda: self.network.is_full(host) or time.monotonic() > give_up_at, "KV")

    def wait_until_given_up(self, replica):
        def is_listed():
            return replica.id in [each.id for each in self.testbed.status().replicas]

        wait_for(lambda: not is_listed(), f"replica {replica.id} to be given up")

    def wait_until_ended(self, *pids):
        wait_for(lambda: not any(map(psutil.pid_exists, pids)), f"the processes {pids} to end")

    def drain(self, replica):
        with self.testbed.operator() as client:
            client.drain_replica(replica.id)

    def end(self, replica, rank, blow):
        signal(replica.ranks[rank].pid, blow)
        self.wait_until_given_up(replica)
        self.wait_until_ended(*(each.pid for each in replica.ranks))


def signal(pid, blow):
    with suppress(psutil.NoSuchProcess):  # on a busy host, Shoal may have given it up already
        getattr(psutil.Process(pid), blow)()


@contextmanager
def paused(pid):
    signal(pid, "suspend")
    try:
        yield
    finally:
        signal(pid, "resume")


# Faults that end no process


@fault(5)
def link_slowed(scene):
    with scene.network.slowed(scene.dice.choice(WORKERS), scene.dice.choice(["500kbit", "4mbit"])):
        time.sleep(BRIEF_S)


@fault(4)
def link_blinks(scene):
    with scene.network.cut(scene.dice.choice([scene.host_of(scene.busiest()), "front"])):
        time.sleep(BRIEF_S)


@fault(2)
def head_cut_off(scene):
    with scene.network.cut("head"):
        time.sleep(BRIEF_S)


@fault(4)
def rank_paused(scene):
    with paused(scene.dice.choice(scene.busiest().ranks).pid):
        time.sleep(BRIEF_S)


@fault(1)
def router_paused(scene):
    with paused(scene.router()):
        time.sleep(BRIEF_S)


@fault(3)
def files_damaged(scene):
    """Half of them: a wrong byte, cut short, of another version, or gone."""
    for path in wait_for(lambda: list(DISK.rglob("*.kv")), "a file in the disk tier"):
        with suppress(FileNotFoundError), path.open("r+b") as file:
            data = bytearray(file.read()) or bytearray(8)
            at, harm = scene.dice.randrange(len(data)), scene.dice.randrange(8)
            if harm < 2:
                at = (at, 7)[harm]
                os.pwrite(file.fileno(), bytes([data[at] ^ 1]), at)
            elif harm == 2:
                file.truncate(at)
            elif harm == 3:
                path.unlink()
    scene.wait_for_answers(15)


@fault(1)
def disk_full(scene):
    for path in list(DISK.rglob("*.kv"))[::2]:  # so that there is something to write
        path.unlink(missing_ok=True)
    filler = DISK / "filler"
    with suppress(OSError), filler.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(2**20))
    scene.wait_for_answers(15)
    filler.unlink()


# Faults that end the router or the gateway


@fault(2)
def router_killed(scene):
    signal(pid := scene.router(), "kill")
    wait_for(lambda: scene.router() != pid, "another router")


@fault(1)
def router_frozen(scene):
    signal(pid := scene.router(), "suspend")
    scene.wait_until_ended(pid)


@fault(1, breaks_connections=True)
def gateway_killed(scene):
    for gateway in wait_for(scene.testbed.gateways, "a gateway"):
        signal(gateway.pid, "kill")
    scene.wait_for_answers(15)


# Faults that end replicas


@fault(3)
def rank_0_killed(scene):
    scene.end(scene.busiest(), 0, "kill")


@fault(3)
def last_rank_killed(scene):
    scene.end(scene.busiest(), -1, "kill")


@fault(1)
def rank_0_frozen(scene):
    scene.end(scene.busiest(), 0, "suspend")


@fault(1)
def last_rank_frozen(scene):
    scene.end(scene.busiest(), -1, "suspend")


@fault(1)
def every_replica_killed(scene):
    replicas = wait_for(scene.testbed.ready_replicas, "a ready replica")
    for replica in replicas:
        signal(scene.dice.choice(replica.ranks).pid, "kill")
    for replica in replicas:
        scene.wait_until_given_up(replica)


@fault(3)
def drained(scene):
    scene.drain(replica := scene.busiest())
    scene.wait_until_given_up(replica)


@fault(2)
def crowded(scene):
    """Long streams come while one replica is away, so some should move to its replacement."""
    scene.end(scene.busiest(), 0, "kill")
    moves, give_up_at = scene.testbed.status().router.moves, time.monotonic() + 15
    CROWD_FLAG.touch()
    scene.clients.switch_to_crowd()
    wait_for(
        lambda: scene.testbed.status().router.moves > moves or time.monotonic() > give_up_at,
        "a move",
    )
    CROWD_FLAG.unlink()


@fault(1)
def link_cut(scene):
    replica = scene.busiest()
    with scene.network.cut(scene.host_of(replica)):
        scene.wait_until_given_up(replica)
    scene.wait_until_ended(*(rank.pid for rank in replica.ranks))


@fault(1)
def prefill_killed(scene):
    replica = scene.busiest("prefill")
    with scene.network.slowed(scene.host_of(replica), _TRICKLE):
        scene.wait_for_transfer(replica)
        scene.end(replica, -1, "kill")


@fault(1)
def prefill_frozen(scene):
    scene.end(scene.busiest("prefill"), 0, "suspend")


@contextmanager
def _handing_over(scene):
    source = scene.busiest()
    with scene.network.slowed(scene.host_of(source), _TRICKLE):
        scene.drain(source)
        scene.wait_for_transfer(source)
        yield source
    scene.wait_until_given_up(source)


@fault(1)
def giver_killed(scene):
    with _handing_over(scene) as source:
        signal(source.ranks[0].pid, "kill")


@fault(1)
def taker_killed(scene):
    heirs = scene.ready()
    with _handing_over(scene) as source:
        for heir in heirs:
            if heir.id != source.id:
                scene.end(heir, 0, "kill")


@fault(1)
def link_cut_in_transfer(scene):
    replica = scene.busiest("prefill")
    with scene.network.slowed(host := scene.host_of(replica), _TRICKLE):
        scene.wait_for_transfer(replica)
        with scene.network.cut(host):
            scene.wait_until_given_up(replica)
    scene.wait_until_ended(*(rank.pid for rank in replica.ranks))


@fault(3, breaks_connections=True)
def redeployed(scene):
    testbed = scene.testbed
    replicas, gateways = testbed.status().replicas, testbed.gateways()
    testbed.deploy(**scene.next_layout())
    wait_for(lambda: testbed.status() and all(map(is_gone, gateways)), "another gateway")
    for replica in replicas:
        scene.wait_until_given_up(replica)


# Faults that end nodes


@fault(1)
def node_lost(scene):
    """With its link cut first, so that no connection is reset."""
    replica = scene.busiest()
    with scene.network.cut(host := scene.host_of(replica)):
        scene.testbed.stop_node(host)
        scene.wait_until_given_up(replica)
    scene.testbed.start_nodes()


@contextmanager
def _without_head(scene):
    """Requests must go on, and no thread may pile up behind the calls that wait for the head."""
    testbed = scene.testbed
    [gateway] = testbed.gateways()
    threads = gateway.num_threads()
    testbed.stop_node("head")
    back_at = time.monotonic() + scene.outage_s
    yield
    scene.wait_for_answers(20)
    while testbed.status() and time.monotonic() < back_at:  # it asks a controller that is gone
        time.sleep(0.1)
    assert gateway.num_threads() <= threads + _SPARE_THREADS, "threads pile up in the gateway"
    testbed.start_nodes()
    scene.wait_for_answers(10)
    assert not is_gone(gateway), "the gateway did not outlive the head"


@fault(1)
def head_lost(scene):
    with _without_head(scene):
        pass


@fault(1)
def head_and_more_lost(scene):
    """Nothing can be replaced until the head is back."""
    replica, router = scene.busiest(), scene.router()
    with _without_head(scene):
        signal(router, "kill")
        signal(scene.dice.choice(replica.ranks).pid, "kill")
        scene.wait_until_given_up(replica)
