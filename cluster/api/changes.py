"""An operator's calls that change what is served. Both fronts translate to these."""

from shoal.cluster.api.model_table import ModelTable, TableRow
from shoal.cluster.api.telemetry.record import note_model
from shoal.cluster.catalog import Edition
from shoal.engine.errors import InvalidRequest, NotFound
from shoal.engine.inputs import Adapter
from shoal.engine.settings import check_adapter_name

_MAX_SOURCE = 4096


async def load_adapter(models: ModelTable, name: str, source: str, model: str | None) -> Adapter:
    try:
        check_adapter_name(name)
    except ValueError as error:
        raise InvalidRequest(str(error)) from None
    holder = models.by_name.get(name)
    if holder and name in holder.names:
        raise InvalidRequest(f"{name!r} is the name of a model, so an adapter cannot have it")
    row = _row(models, model or (holder.name if holder else None))
    if holder and holder is not row:
        raise InvalidRequest(f"{name!r} is an adapter of {holder.name!r}; unload it first")
    return await row.backend.changes.load_adapter(name, _checked(source))


async def unload_adapter(models: ModelTable, name: str) -> None:
    row = models.by_name.get(name)
    if row is None or name in row.names:
        raise NotFound(f"there is no adapter {name[:128]!r}")
    await _row(models, row.name).backend.changes.unload_adapter(name)


async def update_weights(models: ModelTable, source: str, model: str | None) -> tuple[str, Edition]:
    row = _row(models, model)
    return row.name, await row.backend.changes.update_weights(_checked(source))


def _row(models: ModelTable, model: str | None) -> TableRow:
    if not model and len(models.rows) > 1:
        served = ", ".join(repr(row.name) for row in models.rows)
        raise InvalidRequest(f"model: say which of {served} this is for")
    row = models.row(model) if model else models.rows[0]
    if model and model not in row.names:
        raise InvalidRequest(f"model: {model!r} is an adapter; name its model, {row.name!r}")
    note_model(row.name)
    if row.fault:
        raise row.failure()
    return row


def _checked(source: str) -> str:
    if not (0 < len(source) <= _MAX_SOURCE and source.isprintable()):
        raise InvalidRequest("give the path of a folder, or a Hub name")
    return source
