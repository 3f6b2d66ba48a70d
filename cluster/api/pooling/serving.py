"""What both fronts do to embed or rerank. Each text is a request like any other."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

from shoal.cluster.api.call import Call
from shoal.cluster.api.caller import Caller
from shoal.cluster.api.limits import PromptTooLong, at_most
from shoal.cluster.api.prepare import Prepared
from shoal.cluster.api.prompts import Room
from shoal.cluster.api.service import Service
from shoal.cluster.api.settings import Limits
from shoal.cluster.api.telemetry.record import Record, Usage
from shoal.engine.errors import InvalidRequest
from shoal.engine.messages import Request
from shoal.engine.options.model import Options
from shoal.engine.pooling.call import TextCall, Vectors
from shoal.engine.pooling.reader import TextTooLong

T = TypeVar("T")

_INLINE_NUMBERS = 2**14  # about a millisecond of writing
TEXTS_PER_PLACE = 16  # in a queue or a tenant's `max_running`, where a generation takes one


@dataclass(frozen=True, slots=True)
class PreparedTexts:
    call: TextCall
    prepared: Prepared
    width: int


@dataclass(frozen=True, slots=True)
class PooledAnswer:
    call: TextCall
    vectors: Vectors
    usage: Usage
    request_id: str
    model: str
    fingerprint: str | None

    async def written(self, write: Callable[[Self], T]) -> T:
        """On a thread, if it would hold up other calls."""
        is_small = self.vectors.size <= _INLINE_NUMBERS
        return write(self) if is_small else await asyncio.to_thread(write, self)


def prepare_texts(service: Service, call: TextCall, caller: Caller) -> PreparedTexts:
    """Takes as long as the call is large, and may run on any thread."""
    listing, limits = service.models.find(call.model, call.task), service.settings.limits
    model, reader = listing.model, listing.model.text_reader
    call.check(reader.recipe if reader else None)
    assert reader is not None
    _check_size(call, call.chosen_prompt(reader.recipe), limits)
    asked = {"priority": call.priority, "cache_salt": call.cache_salt, "max_new_tokens": 0}
    options = Options.parse(asked)
    options = options.model_copy(update={"cache_salt": caller.salted(options.cache_salt)})
    share = caller.share(options.priority or 0)
    most = listing.backend.max_model_len or model.longest_text or limits.max_prompt_tokens
    may_cut = call.may_cut or call.kept_document_tokens
    why = f"this model's maximum context length is {most} tokens; shorten it, or set truncate"
    room = Room(call.field, most, why, reader.cut_side(call) if may_cut else None)
    shorten = partial(room.fit, encode=partial(model.vocabulary.encode, add_special_tokens=False))
    try:
        requests = [
            Request(
                secrets.token_hex(12),
                text.token_ids,
                options,
                share=share,
                pooling=text.marks,
                shares_place=bool(index % TEXTS_PER_PLACE),
            )
            for index, text in enumerate(reader.read(call, most, shorten))
        ]
    except TextTooLong as error:
        raise PromptTooLong(str(error)) from None
    prepared = Prepared(Call(model=call.model), listing, requests, None)
    return PreparedTexts(call, prepared, reader.recipe.width)


async def pool_texts(
    service: Service, texts: PreparedTexts, record: Record, deadline: float | None = None
) -> PooledAnswer:
    with await service.start(texts.prepared, record, deadline, texts.call.task) as answer:
        rows = [part.vector or b"" for part in await answer.collect()]
        vectors, name = texts.call.vectors(rows, texts.width), texts.prepared.listing.name
        return PooledAnswer(
            texts.call, vectors, answer.usage, record.request_id, name, answer.fingerprint
        )


def _check_size(call: TextCall, prompt: str, limits: Limits) -> None:
    field, shared = call.field, len(prompt) + len(call.query or "") + len(call.cache_salt or "")
    if not call.texts:
        raise InvalidRequest(f"{field}: it is empty; give at least one text")
    at_most(len(call.texts), "texts", field, limits, "max_sequences")
    at_most(shared + max(map(len, call.texts)), "characters", field, limits, "max_prompt_chars")
    size = sum(shared + len(text) for text in call.texts)
    at_most(
        size, "characters, with the query and prompt for each text,", field, limits, "max_body_size"
    )
