"""Turns texts, or pairs of a query and a document, into the tokens that the model reads."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.options.validation import check_token_ids
from shoal.engine.pooling.call import TextCall
from shoal.engine.pooling.marks import TextMarks
from shoal.engine.pooling.recipe import Recipe
from shoal.engine.pooling.templated import TextTemplate, template_for

_AT_ONCE = 64  # texts in one call of the tokenizer
_NO_MARKS = TextMarks()


class TextTooLong(InvalidRequest):
    pass


class ReadText(NamedTuple):
    token_ids: list[int]
    marks: TextMarks = _NO_MARKS


class _Frame(NamedTuple):
    """The special tokens before a text, between it and a second one, and after them."""

    head: list[int]
    middle: list[int]
    tail: list[int]
    second_type_from: int | None = None  # counted in `middle`, if the model has token types

    @property
    def size(self) -> int:
        return len(self.head) + len(self.middle) + len(self.tail)


class TextReader:
    """Safe to share between threads."""

    def __init__(
        self, tokenizer: Any, recipe: Recipe, vocab_size: int, chat_template: str | None = None
    ) -> None:
        if tokenizer is None:
            raise SetupError("an embedding or reranking model needs a tokenizer, and this has none")
        if recipe.lowers_case:
            _lower_case_first(tokenizer)
        self.recipe, self._tokenizer, self._vocab_size = recipe, tokenizer, vocab_size
        self._template = template_for(tokenizer, recipe, chat_template)
        self._frame = self._learn_frame()

    def cut_side(self, call: TextCall) -> Literal["left", "right"]:
        if self._template and call.cut_side == "left":
            raise InvalidRequest("truncation_side: this model's template is cut only on the right")
        side = "right" if self._template else call.cut_side or self._tokenizer.truncation_side
        if side == "left" and call.kept_document_tokens:
            raise InvalidRequest("max_tokens_per_doc: it needs the truncation_side right")
        return side

    def read(
        self, call: TextCall, most: int, shorten: Callable[[str], str] = lambda text: text
    ) -> Iterator[ReadText]:
        """`shorten` may drop what is plainly too much of a text, before that is tokenized."""
        prompt, most = call.chosen_prompt(self.recipe), min(most, call.kept_tokens or most)
        texts = [shorten(text) for text in call.texts if isinstance(text, str)]
        query = None if call.query is None else shorten(call.query)
        if not texts:
            each = self._as_given(call, most)
        elif len(texts) < len(call.texts):
            raise InvalidRequest(f"{call.field}: give either texts or token ids, not both")
        elif self._template:
            each = self._templated(call, self._template, query, texts, prompt, most)
        elif query is None:
            each = self._singles(call, texts, prompt, most)
        else:
            each = self._pairs(call, prompt + query, texts, prompt, most)
        for index, text in enumerate(each):
            ids, name = text.token_ids, f"{call.field}.{index}"
            if len(ids) > most:
                raise _too_long(call, name, len(ids), most)
            if not ids:
                raise InvalidRequest(f"{name}: it is empty; give at least one token")
            while len(ids) > 1 and ids[-1] == self.recipe.padding_id and self.recipe.is_causal:
                ids.pop()
            yield text

    def _as_given(self, call: TextCall, most: int) -> Iterator[ReadText]:
        if call.texts and (call.prompt or call.prompt_name):
            raise InvalidRequest("prompt_name: a prompt needs texts, not token ids")
        head, _, tail, _ = self._frame
        for ids in (list(each) for each in call.texts if not isinstance(each, str)):
            check_token_ids(call.field, ids, self._vocab_size)
            start = len(head) * (ids[: len(head)] == head)
            end = len(ids) - len(tail) * (ids[len(ids) - len(tail) :] == tail)
            if len(ids) > most:
                own = self._cut(call, ids[start:end], most - start - len(ids) + end)
                ids = ids[:start] + own + ids[end:]
            yield ReadText(ids)

    def _singles(
        self, call: TextCall, texts: list[str], prompt: str, most: int
    ) -> Iterator[ReadText]:
        head, _, tail, _ = frame = self._frame
        marks, room = TextMarks(0, self._num_unpooled(prompt)), most - frame.size
        for ids in self._encode_each([prompt + text for text in texts]):
            yield ReadText(head + self._cut(call, ids, room) + tail, marks)

    def _pairs(
        self, call: TextCall, query: str, documents: list[str], prompt: str, most: int
    ) -> Iterator[ReadText]:
        head, middle, tail, second_type_from = frame = self._frame
        (query_ids,), num_unpooled = self._encode_each([query]), self._num_unpooled(prompt)
        for whole in self._encode_each(documents):
            ids = whole[: call.kept_document_tokens]
            rooms = _shares(len(query_ids), len(ids), most - frame.size)
            first, second = self._cut(call, query_ids, rooms[0]), self._cut(call, ids, rooms[1])
            start = 0 if second_type_from is None else len(head) + len(first) + second_type_from
            yield ReadText(head + first + middle + second + tail, TextMarks(start, num_unpooled))

    def _templated(
        self,
        call: TextCall,
        template: TextTemplate,
        query: str | None,
        texts: list[str],
        prompt: str,
        most: int,
    ) -> Iterator[ReadText]:
        self.cut_side(call)
        ending = template.ending(prompt) if call.may_cut else []
        if kept := call.kept_document_tokens:
            texts = [
                text if len(ids) <= kept else self._tokenizer.decode(ids[:kept])
                for text, ids in zip(texts, self._encode_each(texts), strict=True)
            ]
        for text in texts:
            ids = template.encode([text] if query is None else [query, text], prompt)
            is_cut = call.may_cut and len(ids) > most > len(ending)
            yield ReadText(ids[: most - len(ending)] + ending if is_cut else ids)

    def _cut(self, call: TextCall, ids: list[int], room: int) -> list[int]:
        """Uncut, what is too long is refused."""
        if len(ids) <= room or not call.may_cut or room < 0:
            return ids
        return ids[:room] if self.cut_side(call) == "right" else ids[len(ids) - room :]

    def _encode_each(self, texts: Sequence[str]) -> Iterator[list[int]]:
        extras = dict.fromkeys(("return_attention_mask", "return_token_type_ids"), False)
        for start in range(0, len(texts), _AT_ONCE):
            some = texts[start : start + _AT_ONCE]
            encoded = self._tokenizer(some, add_special_tokens=False, verbose=False, **extras)
            yield from encoded["input_ids"]

    def _num_unpooled(self, prompt: str) -> int:
        if self.recipe.pools_prompt or not prompt:
            return 0
        ids = self._tokenizer(prompt, verbose=False)["input_ids"]
        return len(ids) - bool(ids and ids[-1] in self._tokenizer.all_special_ids)

    def _learn_frame(self) -> _Frame:
        texts = ["a", "b"] if self.recipe.task == "rerank" else ["a"]
        encoded = self._tokenizer(*texts, return_special_tokens_mask=True)
        ids, types = encoded["input_ids"], encoded.get("token_type_ids") or []
        own = [at for at, is_added in enumerate(encoded["special_tokens_mask"]) if not is_added]
        lengths = [len(each) for each in self._encode_each(texts)]
        end = own[0] + lengths[0]
        middle = ids[end : own[lengths[0]]] if len(texts) > 1 else []
        second_type_from = types.index(1) - end if 1 in types[end:] else None
        return _Frame(ids[: own[0]], middle, ids[own[-1] + 1 :], second_type_from)


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer text gives way first, as by the tokenizers' `longest_first`."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _too_long(call: TextCall, name: str, count: int, most: int) -> InvalidRequest:
    if call.may_cut:
        return InvalidRequest(f"{name}: {most} tokens do not hold the model's own special ones")
    return TextTooLong(
        f"{name}: the prompt is too long. It has {count} tokens"
        f"{' with the query' * (call.query is not None)}, and this model's maximum context length "
        f"is {most} tokens; shorten it, or set truncate"
    )


def _lower_case_first(tokenizer: Any) -> None:
    from tokenizers import normalizers

    if not hasattr(tokenizer, "backend_tokenizer"):
        raise SetupError("do_lower_case needs a tokenizer that the tokenizers library runs")
    backend = tokenizer.backend_tokenizer
    own = [backend.normalizer] if backend.normalizer else []
    backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
