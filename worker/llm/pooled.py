"""`LLM.embed` and `LLM.rerank`: many texts, a window of them in the engine at a time."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from shoal.engine.decoding.generation import Hooks
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Options
from shoal.engine.pooling.call import TextCall, Vectors
from shoal.engine.pooling.reader import ReadText, TextReader
from shoal.engine.pooling.recipe import recipe_of
from shoal.worker.llm.handle import Handle
from shoal.worker.llm.local_engine import LocalEngine

_WINDOW = 1024


@dataclass(frozen=True, slots=True)
class Ranked:
    index: int  # among the documents that were given
    relevance_score: float
    document: str


class PooledCalls:
    """`texts` are as a caller gives them, and `how` are the other fields of a `TextCall`."""

    def __init__(self, engine: LocalEngine) -> None:
        checkpoint, self._engine = engine.running.checkpoint, engine
        size, recipe = engine.running.ranks.vocab_size, recipe_of(checkpoint.config)
        self._reader = TextReader(checkpoint.tokenizer, recipe, size) if recipe else None

    def embed(self, texts: Any, **how: Any) -> Vectors:
        items = [texts] if isinstance(texts, str) else _listed(texts, "texts")
        is_lone = isinstance(texts, str) or (items and all(isinstance(i, Integral) for i in items))
        items = [items] if is_lone and not isinstance(texts, str) else items
        vectors = self._run(TextCall([*map(_text_or_ids, items)], **how))
        return vectors[0] if is_lone else vectors

    def rerank(self, query: str, documents: Iterable[str], **how: Any) -> list[Ranked]:
        documents = _listed(documents, "documents")
        texts = [_text(each, "documents") for each in documents]
        call = TextCall(texts, _text(query, "query"), "documents", **how)
        return [Ranked(i, score, texts[i]) for i, score in call.ranking(self._run(call))]

    def _run(self, call: TextCall) -> Vectors:
        for name in ("prompt", "prompt_name"):
            _text(getattr(call, name) or "", name)
        for name in ("dimensions", "top_n"):
            if not isinstance(getattr(call, name), Integral | None):
                raise InvalidRequest(f"{name}: give a whole number")
        call.check(self._reader.recipe if self._reader else None)
        assert self._reader
        capacity = self._engine.running.ranks.capacity
        # All are read first, so that a text which is refused wastes none of the model's time.
        texts = deque(self._reader.read(call, capacity.max_attached_len or capacity.max_model_len))
        with self._engine.weights.gate.held():  # vectors of two sets of weights do not compare
            return call.vectors(self._pool(texts), self._reader.recipe.width)

    def _pool(self, texts: deque[ReadText]) -> list[bytes]:
        options, hooks, rows = Options(), Hooks(), []
        running: deque[Handle] = deque()
        try:
            while texts or running:
                while texts and len(running) < _WINDOW:
                    ids, marks = texts.popleft()
                    running.append(self._engine.start(ids, options, hooks, pooling=marks))
                rows.append(running[0].result().vector or b"")
                running.popleft()
        finally:
            for handle in running:
                handle.cancel()
        return rows


def _listed(items: Any, name: str) -> list[Any]:
    if isinstance(items, str | bytes | dict) or not isinstance(items, Iterable):
        raise InvalidRequest(f"{name}: give a list")
    return list(items.tolist() if hasattr(items, "tolist") else items)


def _text(text: object, name: str) -> str:
    if not isinstance(text, str):
        raise InvalidRequest(f"{name}: a text is a string, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"{name}: a text has half of a surrogate pair") from None
    return text


def _text_or_ids(item: Any) -> str | list[int]:
    ids = item.tolist() if hasattr(item, "tolist") else item
    if isinstance(ids, list | tuple) and all(isinstance(each, Integral) for each in ids):
        return [int(each) for each in ids]
    return _text(item, "texts")
