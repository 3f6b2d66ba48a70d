"""Finds the flag of vLLM's that a word names, by vLLM's rules of spelling."""

from collections.abc import Iterator
from dataclasses import dataclass

from shoal.cluster.config.vllm.rows import FlagRow
from shoal.cluster.config.vllm.table import ROWS

_INVERSES = {"enable-": "disable-", "disable-": "enable-"}


@dataclass(frozen=True)
class VllmFlag:
    names: tuple[str, ...]  # the first is the usual one
    takes: str  # empty for a switch
    row: FlagRow

    @property
    def takes_several(self) -> bool:
        return self.takes.endswith("...")

    @property
    def takes_json(self) -> bool:
        return self.takes == "JSON"


def flags_of(row: FlagRow) -> Iterator[VllmFlag]:
    for usage in row.usage.split(", "):
        names, _, takes = usage.partition(" ")
        yield VllmFlag(tuple(names.split("|")), takes, row)


def bare(name: str) -> str:
    return name.lstrip("-").replace("_", "-")


def as_key(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def _spellings() -> Iterator[tuple[str, tuple[VllmFlag, bool]]]:
    for flag in (flag for row in ROWS for flag in flags_of(row)):
        for name in map(bare, flag.names):
            yield name, (flag, False)
            if not flag.takes:
                yield f"no-{name}", (flag, True)
                for prefix, inverse in _INVERSES.items():
                    if name.startswith(prefix):
                        yield inverse + name.removeprefix(prefix), (flag, True)


SPELLINGS = dict(_spellings())  # each with its flag, and whether it switches that off


def find_flag(name: str) -> VllmFlag | None:
    return SPELLINGS.get(bare(name), (None, False))[0]
