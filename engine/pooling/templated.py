"""Texts and pairs that go through a chat template, as sentence-transformers gives them to it."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from shoal.engine.errors import InvalidRequest, SetupError
from shoal.engine.pooling.recipe import ClassifierStage, ContrastStage, Recipe
from shoal.engine.text.chat_prompt import ChatEncoder, ChatInput, template_source

# The prompt that Qwen3's rerankers were trained on. Their first release did not ship it.
_QWEN3_RERANKER = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "{% for message in messages if message.role in ('query', 'document') %}"
    "<{{ message.role | capitalize }}>: {{ message.content }}{{ '' if loop.last else '\\n' }}"
    "{% endfor %}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)
_PROBES = (("alpha", "omega"), ("12", "34"))


class TextTemplate:
    def __init__(self, tokenizer: Any, template: Any, recipe: Recipe, is_flat: bool) -> None:
        self._tokenizer, self._variables = tokenizer, recipe.template_variables
        self._template, self._is_flat = template, is_flat
        self._roles = ("query", "document") if recipe.task == "rerank" else ("user",)
        self._encoder = ChatEncoder(tokenizer, template_source(template or tokenizer.chat_template))

    def encode(self, texts: Sequence[str], prompt: str) -> list[int]:
        """A control token that a text spells stays text."""
        try:
            return self._encoder.encode(self._input(texts, prompt), self._render)
        except Exception as error:  # a template can raise anything
            raise InvalidRequest(f"the chat template refused a text: {error!s:.300}") from None

    def ending(self, prompt: str) -> list[int]:
        """The tokens after the last text, which a cut must keep."""
        first, second = (reversed(self.encode(probe, prompt)) for probe in _PROBES)
        same = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        return [token_id for token_id, _ in same][::-1]

    def shows_texts(self) -> bool:
        with suppress(Exception):
            text = self._render(self._input(_PROBES[0], ""))
            return all(word in text for word in _PROBES[0][: len(self._roles)])
        return False

    def _input(self, texts: Sequence[str], prompt: str) -> ChatInput:
        turns = [("system", prompt)] * bool(prompt) + [*zip(self._roles, texts, strict=False)]
        messages = [
            {"role": role, "content": text if self._is_flat else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        return ChatInput(messages, [], {})

    def _render(self, given: ChatInput) -> str:
        text: str = self._tokenizer.apply_chat_template(
            given.messages, chat_template=self._template, tokenize=False, **self._variables
        )
        return text


def template_for(tokenizer: Any, recipe: Recipe, override: str | None) -> TextTemplate | None:
    """None if texts are tokenized as they are."""
    if recipe.messages is None:
        return None
    kinds = {"flat": [True], "structured": [False]}.get(recipe.messages, [True, False])
    for is_flat in kinds:
        if (own := TextTemplate(tokenizer, override, recipe, is_flat)).shows_texts():
            return own
    head = recipe.stages[0] if recipe.stages else None
    if override is None and recipe.messages == "auto" and head == ClassifierStage():
        return None  # its template, if it has one, is left over from the model that it was made of
    if override is None and isinstance(head, ContrastStage):
        ids = [tokenizer.convert_tokens_to_ids(t) if isinstance(t, str) else t for t in head.tokens]
        is_chatml = "<|im_start|>" in tokenizer.get_added_vocab()
        if is_chatml and tokenizer.convert_ids_to_tokens(ids) == ["yes", "no"]:
            return TextTemplate(tokenizer, _QWEN3_RERANKER, recipe, is_flat=True)
    roles = "query and document" if recipe.task == "rerank" else "user"
    raise SetupError(f"this model needs a chat_template that renders messages of the role {roles}")
