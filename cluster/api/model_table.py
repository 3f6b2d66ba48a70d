"""The models that a gateway serves, by each name that a call may give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.telemetry.record import note_model
from shoal.cluster.backend import Backend
from shoal.cluster.status import ClusterStatus
from shoal.engine.errors import InvalidRequest, ModelFailed, NotFound, Unavailable
from shoal.engine.inputs import Adapter

Task = Literal["complete", "chat", "images", "embed", "rerank"]


@dataclass(frozen=True, slots=True)
class Listing:
    name: str  # to answer under
    model: ServedModel
    backend: Backend
    adapter: Adapter | None = None


@dataclass(slots=True)
class TableRow:
    """One model. Beside others, its files may be read late, or never."""

    names: list[str]
    source: str
    backend: Backend
    model: ServedModel | None = None
    file_fault: str | None = None  # why the gateway could not read its files
    replica_fault: str | None = None  # why no replica could load it
    was_asked_for: bool = False  # while it had a fault

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def fault(self) -> str | None:
        return self.file_fault or self.replica_fault

    @property
    def tasks(self) -> list[Task]:
        if self.model is None:
            return []
        if self.model.text_reader:
            return [self.model.text_reader.recipe.task]
        if not self.model.template.exists:
            return ["complete"]
        try:
            self.model.template.image_markup()
        except InvalidRequest:
            return ["complete", "chat"]
        return ["complete", "chat", "images"]

    def failure(self) -> ModelFailed:
        return ModelFailed(f"the model {self.name!r} failed to load: {self.fault}")

    def listing(self, name: str) -> Listing:
        note_model(self.name)
        if self.fault:
            self.was_asked_for = True
            raise self.failure()
        if self.model is not None:
            adapter = self.backend.changes.adapters.get(name)
            if adapter is None and name not in self.names:  # unloaded since it was looked up
                raise NotFound(f"model: {name!r} is no longer served here")
            return Listing(name, self.model, self.backend, adapter)
        raise Unavailable(f"the files of the model {self.name!r} are still being fetched")

    async def status(self) -> ClusterStatus:
        status = await self.backend.status()
        status.model, status.names, status.tasks = self.name, self.names, [*self.tasks]
        for replica in status.replicas:
            replica.model = self.name
        if self.model is not None:
            chosen = self.model.template.chosen
            status.tool_format = chosen.calls_summary
            status.reasoning_format = chosen.thinking_summary
        if self.fault:
            status.state, status.error, status.pending = "failed", self.fault, None
        elif self.model is not None and any(
            r.role == "decode" and r.state in ("ready", "updating") for r in status.replicas
        ):
            status.state = "ready"
        else:
            is_wanted = status.pending or status.queued or not self.backend.healthy
            status.state = "starting" if is_wanted else "idle"
        return status


class ModelTable:
    def __init__(self, served: Sequence[tuple[ServedModel, Backend]]) -> None:
        self.rows = [TableRow(m.names, m.source, backend, m) for m, backend in served]
        self.is_list = len(self.rows) > 1  # whether status and metrics tell models apart

    @classmethod
    def of_rows(cls, rows: Sequence[TableRow], *, is_list: bool) -> Self:
        table = cls(())
        table.rows, table.is_list = list(rows), is_list
        return table

    @property
    def by_name(self) -> dict[str, TableRow]:
        own = {name: row for row in self.rows for name in row.names}
        return own | {name: row for row in self.rows for name in row.backend.changes.adapters}

    def row(self, name: str) -> TableRow:
        for row in self.rows:
            if name in row.names or name in row.backend.changes.adapters:
                return row
        served = ", ".join(map(repr, self.by_name))
        raise NotFound(f"model: {name[:128]!r} is not served here, only {served:.1000}")

    def find(self, requested: str | None, task: Task = "complete") -> Listing:
        """`task` only chooses for a call that names no model. A model refuses what it cannot do."""
        if requested:
            return self.row(requested).listing(requested)
        row = self._first_for(task)
        return row.listing(row.name)

    def find_tokenizer(self, requested: str | None, task: Task = "complete") -> Listing:
        """Any model can tokenize, so with none for `task` it is the first."""
        if not requested and not any(task in row.tasks for row in self.rows):
            requested = next((row for row in self.rows if not row.fault), self.rows[0]).name
        return self.find(requested, task)

    @property
    def healthy(self) -> bool:
        return any(row.backend.healthy and not row.fault for row in self.rows)

    def _first_for(self, task: Task) -> TableRow:
        if len(self.rows) == 1:
            return self.rows[0]
        # One whose files are on their way keeps its place, or the choice would change later.
        able = [row for row in self.rows if task in row.tasks or not (row.model or row.fault)]
        if task not in ("embed", "rerank"):  # vectors and scores of two models must never be mixed
            able.sort(key=lambda row: row.fault is not None)
        if able:
            return able[0]
        if unread := next((row for row in self.rows if row.model is None), None):
            return unread
        abilities = "; ".join(f"{row.name!r} has {', '.join(row.tasks)}" for row in self.rows)
        raise InvalidRequest(f"model: none that is served here has the task {task}: {abilities}")
