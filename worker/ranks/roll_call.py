"""Keeps ranks in step while they start, and ends the start when one of them is stuck.

NCCL's set-up and a read from a dead disk cannot be interrupted. So each rank does a phase's work on
another thread, while its own tells rank 0 how that goes, over the links that later carry plans.
"""

import select
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec

from shoal.engine.errors import SetupError
from shoal.worker.collectives.interface import RankLost
from shoal.worker.collectives.links import Link
from shoal.worker.ranks.errand import Errand
from shoal.worker.ranks.peers import Peers
from shoal.worker.ranks.phases import StartPhase

BEAT_S = 1.0
SILENCE_S = 600.0  # long, as a slow read may hold Python's lock and so delay the beats


class RankDidNotStart(RankLost, SetupError):
    """A follower's own `SetupError` arrives as text, so every loss at start-up counts as one."""


class _Beat(msgspec.Struct, tag=True):
    place: str


class _Done(msgspec.Struct, tag=True):
    result: Any  # from rank 0, the list of every rank's


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(_Beat | _Done).decode


class RollCall:
    """`explain` gives the cause of a loss. It is asked while the other ranks still wait."""

    def __init__(self, peers: Peers, explain: Callable[[RankLost], str] = str) -> None:
        self._peers, self._explain = peers, explain

    def __call__(self, phase: StartPhase, work: Callable[[], object]) -> list[Any]:
        """Every rank calls this at once, and gets every rank's result as plain data."""
        self._peers.timeout_s = 2 * phase.limit_s  # so that the phase's own message comes first
        with closing(Errand(work)) as errand:
            try:
                return (self._follow if self._peers.rank else self._lead)(phase, errand)
            except RankLost as loss:
                cause = str(loss) if isinstance(loss, RankDidNotStart) else self._explain(loss)
                own_error = errand.error
                self._peers.close()
                errand.wait_briefly()
                # A fault that all ranks share is told in rank 0's own words.
                if isinstance(error := own_error or errand.error, SetupError):
                    raise error from None
                raise RankDidNotStart(cause) from loss
            except KeyboardInterrupt:
                self._peers.close()  # this wakes work that waits for another rank
                raise
            finally:
                errand.interrupt(while_advancing=phase.must_advance)

    def _lead(self, phase: StartPhase, errand: Errand) -> list[Any]:
        began, ranks = time.monotonic(), range(self._peers.size)
        heard = dict.fromkeys(ranks, (began, "not begun"))  # of each rank that is still at work
        results: list[Any] = [None for _ in ranks]
        next_beat = began + BEAT_S
        while heard:
            for source in _ready([*self._peers.links, *[errand] * (0 in heard)], next_beat):
                rank, word = self._hear(source)
                if isinstance(word, _Done):
                    results[rank] = word.result
                    del heard[rank]
                else:
                    heard[rank] = time.monotonic(), word.place
            if heard and (now := time.monotonic()) >= next_beat:
                next_beat = now + BEAT_S
                if 0 in heard and (beat := _beat_of(phase, errand)):
                    heard[0] = now, beat.place
                _raise_if_late(phase, heard, began, now)
                self._tell(_Beat("waiting"))
        self._tell(_Done(results))
        return list(msgspec.to_builtins(results))

    def _follow(self, phase: StartPhase, errand: Errand) -> list[Any]:
        """Rank 0 judges the work of all, so a follower only minds that rank 0 is there."""
        [leader], is_working = self._peers.links, True
        heard = time.monotonic()
        next_beat = heard + BEAT_S
        while True:
            for source in _ready([leader, *[errand] * is_working], next_beat):
                _, word = self._hear(source)
                if source is errand:
                    is_working = False
                    self._tell(word)
                elif isinstance(word, _Done):
                    return list(word.result)
                else:
                    heard = time.monotonic()
            if (now := time.monotonic()) >= next_beat:
                next_beat = now + BEAT_S
                if now - heard > 2 * SILENCE_S:
                    raise RankDidNotStart(
                        f"rank 0 was silent for {now - heard:.0f} s during {phase.doing}; "
                        "its process may be frozen"
                    )
                if is_working and (beat := _beat_of(phase, errand)):
                    self._tell(beat)

    def _hear(self, source: Link | Errand) -> tuple[int, _Beat | _Done]:
        if isinstance(source, Errand):
            if source.error is not None:
                raise source.error
            return self._peers.rank, _Done(source.result)
        with self._own_reason_first():
            return source.peer, _decode(source.receive(SILENCE_S))

    def _tell(self, word: _Beat | _Done) -> None:
        """A frozen rank's socket is full after a minute of beats. Waiting on it would stop time."""
        with self._own_reason_first():
            for link in self._peers.links:
                if isinstance(word, _Done) or link.has_room():
                    link.send(_encode(word), SILENCE_S)

    @contextmanager
    def _own_reason_first(self) -> Iterator[None]:
        try:
            yield
        except RankLost:
            self._peers.check()  # if this rank hung up itself, that has the reason
            raise


def _ready(sources: list[Link | Errand], until: float) -> list[Link | Errand]:
    poller = select.poll()
    for source in sources:
        poller.register(source, select.POLLIN)
    ready = dict(poller.poll(1000 * max(until - time.monotonic(), 0)))
    return [source for source in sources if source.fileno() in ready]


def _beat_of(phase: StartPhase, errand: Errand) -> _Beat | None:
    return _Beat(errand.place()) if not phase.must_advance or errand.has_advanced() else None


def _raise_if_late(
    phase: StartPhase, heard: dict[int, tuple[float, str]], began: float, now: float
) -> None:
    def describe(rank: int) -> str:
        when, place = heard[rank]
        silence = f", then silent for {now - when:.0f} s" * (now - when > 5 * BEAT_S)
        return f"rank {rank} ({place}{silence})"

    if silent := [rank for rank, (when, _) in heard.items() if now - when > SILENCE_S]:
        who = " and ".join(map(describe, silent))
        raise RankDidNotStart(f"{who} stood still during {phase.doing}; {phase.cause}")
    if now - began > phase.limit_s:
        who = " and ".join(map(describe, heard))
        raise RankDidNotStart(
            f"{who} did not finish {phase.doing} within {phase.limit_s:g} s; {phase.cause}"
        )
