"""The routes that change what is served. Those for adapters are spelled as vLLM's are."""

from shoal.cluster.api import changes
from shoal.cluster.api.http.exchange import Exchange
from shoal.cluster.api.http.route import Route, take_body
from shoal.cluster.api.service import Service
from shoal.engine.errors import InvalidRequest
from shoal.engine.parsing import WireModel


class LoadAdapterBody(WireModel):
    lora_name: str
    lora_path: str
    model: str | None = None
    load_inplace: bool = True


class UnloadAdapterBody(WireModel):
    NOTES = frozenset({"lora_int_id", "lora_path"})

    lora_name: str


class UpdateWeightsBody(WireModel):
    source: str
    model: str | None = None


async def load_adapter(service: Service, exchange: Exchange) -> None:
    """Serve a LoRA adapter under a name, which a call then gives as its model."""
    body = take_body(service, exchange, LoadAdapterBody)
    if not body.load_inplace and body.lora_name in service.models.by_name:
        raise InvalidRequest(f"lora_name: {body.lora_name!r} is taken, and load_inplace is false")
    loaded = await changes.load_adapter(service.models, body.lora_name, body.lora_path, body.model)
    await exchange.reply_json({"lora_name": loaded.name, "digest": loaded.digest})


async def unload_adapter(service: Service, exchange: Exchange) -> None:
    """Forget an adapter. Answers that have begun with it end with it."""
    body = take_body(service, exchange, UnloadAdapterBody)
    await changes.unload_adapter(service.models, body.lora_name)
    await exchange.reply_json({"lora_name": body.lora_name})


async def update_weights(service: Service, exchange: Exchange) -> None:
    """Give the replicas new weights one by one, and answer once all have them."""
    body = take_body(service, exchange, UpdateWeightsBody)
    model, edition = await changes.update_weights(service.models, body.source, body.model)
    await exchange.reply_json({"model": model, "digest": edition.digest})


ROUTES = (
    Route("POST", "/v1/load_lora_adapter", load_adapter, LoadAdapterBody, access="admin"),
    Route("POST", "/v1/unload_lora_adapter", unload_adapter, UnloadAdapterBody, access="admin"),
    Route("POST", "/update_weights", update_weights, UpdateWeightsBody, access="admin"),
)
