"""A cluster's status, drawn for a terminal."""

from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from shoal.cluster.status import ClusterStatus, ReplicaStatus
from shoal.cluster.terminal import one_line
from shoal.engine.cache.memory_plan import format_size
from shoal.engine.errors import ShoalError

_BAR_WIDTH = 10
_STATE_STYLES = {"ready": "green", "starting": "yellow", "draining": "yellow", "failed": "red"}


def render(status: ClusterStatus, rates: Mapping[str, float] | None = None) -> RenderableType:
    """`rates` has tokens per second by replica, which takes two readings."""
    if status.models:
        blocks = [part for model in status.models for part in ("", _render_one(model, rates, True))]
        return Group(*blocks[1:])
    return _render_one(status, rates, False)


def _render_one(
    status: ClusterStatus, rates: Mapping[str, float] | None, is_listed: bool
) -> RenderableType:
    decoders = [replica for replica in status.replicas if replica.role == "decode"]
    prefillers = [replica for replica in status.replicas if replica.role == "prefill"]
    router = status.router.policy if status.router.pid else "the router is down"
    title = Text.assemble((one_line(status.model), "bold"))
    if is_listed:
        title.append(f" ({', '.join(status.tasks)})" * bool(status.tasks) + ": ")
        title.append(status.state or "", _STATE_STYLES.get(status.state or ""))
    if status.error:
        return Group(title, Text(one_line(status.error), "red"), *_failed_replicas(status))
    heading = Text.assemble(
        title,
        f"\n{_ready(decoders)} replicas ready, ",
        f"{status.queued} queued at the gateway, routing: ",
        (one_line(router), "" if status.router.pid else "red"),
    )
    parts: list[RenderableType] = [heading]
    if decoders:
        parts += ["", _table(decoders, rates)]
    if prefillers:
        parts += ["", f"{_ready(prefillers)} prefill replicas ready", _table(prefillers, None)]
    if stores := [replica for replica in status.replicas if _stores_or_moves_kv(replica)]:
        parts += ["", _kv_table(stores)]
    if notes := _notes(status):
        parts += ["", *map(one_line, notes)]
    if faults := _faults(status):
        parts += ["", *(Text(one_line(fault), "red") for fault in faults)]
    return Group(*parts)


def _ready(replicas: list[ReplicaStatus]) -> str:
    return f"{sum(replica.state == 'ready' for replica in replicas)} of {len(replicas)}"


def _failed_replicas(status: ClusterStatus) -> list[str]:
    return [one_line(f"replica {replica.id} will try again") for replica in status.replicas]


class Watcher:
    """Renders one reading after another, with the rates between them."""

    def __init__(self) -> None:
        self._generated: dict[str, int] = {}
        self._read_at = 0.0
        self._view: RenderableType = ""

    def render(self, update: ClusterStatus | ShoalError, now: float) -> RenderableType:
        if isinstance(update, ShoalError):
            lost = f"\nNo answer for {now - self._read_at:.0f} s: {one_line(str(update))}"
            return Group(self._view, Text(lost, "red"))
        generated = {replica.id: replica.generated_tokens for replica in update.replicas}
        rates = {
            id_: max(generated[id_] - self._generated[id_], 0) / (now - self._read_at)
            for id_ in generated.keys() & self._generated.keys()
        }
        self._generated, self._read_at, self._view = generated, now, render(update, rates)
        return self._view


def _table(replicas: list[ReplicaStatus], rates: Mapping[str, float] | None) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("replica", overflow="fold")
    table.add_column("state", no_wrap=True)
    table.add_column("blocks", overflow="crop")
    last = "served" if rates is None else "tokens/s"
    for name in ("in use", "running", "waiting", "cached", last):
        table.add_column(name, justify="right", no_wrap=True)
    for replica in replicas:
        used = replica.total_blocks - replica.free_blocks
        rate = (rates or {}).get(replica.id)
        table.add_row(
            one_line(replica.id),
            Text(replica.state, _STATE_STYLES.get(replica.state, "yellow")),
            _bar(used, replica.total_blocks),
            f"{used}/{replica.total_blocks}" if replica.total_blocks else "-",
            str(replica.running),
            Text(str(replica.waiting), "yellow" if replica.waiting else ""),
            f"{replica.cached_tokens / replica.prompt_tokens:.0%}"
            if replica.prompt_tokens
            else "-",
            str(replica.served) if rates is None else "-" if rate is None else f"{rate:.0f}",
        )
    return table


def _stores_or_moves_kv(replica: ReplicaStatus) -> bool:
    moved = replica.fetched_bytes or replica.sent_bytes or replica.failed_fetches
    return bool(replica.host_blocks or replica.disk_bytes or moved)


def _kv_table(replicas: list[ReplicaStatus]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0))
    table.add_column("replica", overflow="fold")
    for name in ("host tier", "disk tier", "from host", "from disk", "from peers", "sent"):
        table.add_column(name, justify="right", no_wrap=True)
    for each in replicas:
        table.add_row(
            one_line(each.id),
            f"{each.used_host_blocks / each.host_blocks:.0%}" if each.host_blocks else "-",
            format_size(each.disk_bytes) if each.disk_bytes else "-",
            *map(str, (each.host_tokens, each.disk_tokens, each.fetched_tokens)),
            format_size(each.sent_bytes) if each.sent_bytes else "-",
        )
    return table


def _bar(used: int, total: int) -> Text:
    if not total:
        return Text()
    filled = -(-used * _BAR_WIDTH // total)
    style = "red" if used > 0.9 * total else "cyan"
    return Text.assemble(("█" * filled, style), ("░" * (_BAR_WIDTH - filled), "dim"))


def _notes(status: ClusterStatus) -> list[str]:
    notes = sorted({_describe(replica) for replica in status.replicas if replica.ranks})
    notes += [f"{r.id} is {r.state}: {r.reason}" for r in status.replicas if r.reason]
    formats = {"Tool calls": status.tool_format, "Reasoning": status.reasoning_format}
    if not {"embed", "rerank"} & {*status.tasks}:
        notes += [f"{part}: {summary}" for part, summary in formats.items() if summary]
    if status.adapters:
        notes.append(f"Adapters: {', '.join(status.adapters):.500}")
    if status.weights and status.weights != status.model:
        notes.append(f"Weights: {status.weights}")
    if status.router.moves:
        notes.append(f"Requests moved off overloaded replicas: {status.router.moves}")
    if failed := sum(replica.failed_fetches for replica in status.replicas):
        notes.append(f"Fetches that failed, and were computed instead: {failed}")
    if damaged := sum(replica.damaged_pages for replica in status.replicas):
        notes.append(f"Damaged files in the disk tier: {damaged}")
    if status.pending:
        notes.append(f"Pending: {status.pending}")
    if status.last_death:
        notes.append(f"Last lost: {status.last_death}")
    return notes


def _faults(status: ClusterStatus) -> list[str]:
    return [
        f"{replica.id} uses {check.replacement}, as {check.name} failed its check on rank "
        f"{index}: {check.fault}"
        for replica in status.replicas
        for index, rank in enumerate(replica.ranks)
        for check in rank.checks
        if check.fault
    ]


def _describe(replica: ReplicaStatus) -> str:
    devices = ", ".join(sorted({rank.device.partition(":")[0] for rank in replica.ranks}))
    count = len(replica.ranks)
    kernels = f", {replica.kernels} kernels" if replica.kernels else ""
    promise = "answers repeat bit for bit" if replica.repeatable else "rounding may vary"
    named = f"; {replica.fingerprint}" if replica.fingerprint else ""
    return f"{count} rank{'s' * (count > 1)} per replica on {devices}{kernels}; {promise}{named}"
