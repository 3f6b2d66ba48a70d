"""A call to embed or rerank as any front hands it over, and what is done to its results."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from shoal.engine.errors import InvalidRequest
from shoal.engine.pooling.recipe import PoolingTask, Recipe
from shoal.engine.prompt_forms import USES

Vectors = NDArray[np.float32]

_QWEN3_HINT = (
    "; to serve Qwen3's original reranker, set hf_overrides to "
    '{"classifier_from_token": ["no", "yes"]}'
)


@dataclass(frozen=True, slots=True)
class TextCall:
    texts: Sequence[str | list[int]]  # with a query, the documents
    query: str | None = None
    field: str = "texts"  # what the caller's protocol calls them
    model: str | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    truncate: bool = False
    kept_tokens: int | None = None  # cuts to fewer than the model takes
    kept_document_tokens: int | None = None
    cut_side: Literal["left", "right"] | None = None  # unset, the tokenizer's
    dimensions: int | None = None
    top_n: int | None = None
    priority: int | None = None
    cache_salt: str | None = None

    @property
    def task(self) -> PoolingTask:
        return "embed" if self.query is None else "rerank"

    @property
    def may_cut(self) -> bool:
        return self.truncate or self.kept_tokens is not None

    def check(self, recipe: Recipe | None) -> None:
        """`recipe` is the model's, if it has one."""
        if recipe is None or recipe.task != self.task:
            hint = _QWEN3_HINT if recipe is None and self.task == "rerank" else ""
            use = USES[recipe.task] if recipe else "it generates text"
            raise InvalidRequest(f"model: it cannot {self.task}; {use}{hint}")
        if self.dimensions is not None and not 0 < self.dimensions <= recipe.width:
            raise InvalidRequest(f"dimensions: it must be from 1 to the model's {recipe.width}")
        if self.kept_tokens == 0:
            raise InvalidRequest("truncate_prompt_tokens: give 1 or more, or -1 for all that fit")
        if self.top_n is not None and self.top_n < 1:
            raise InvalidRequest("top_n: it must be 1 or more")

    def chosen_prompt(self, recipe: Recipe) -> str:
        if self.prompt_name is None:
            return recipe.default_prompt if self.prompt is None else self.prompt
        if self.prompt is not None:
            raise InvalidRequest("prompt_name: give it or prompt, not both")
        if self.prompt_name not in recipe.prompts:
            known = ", ".join(map(repr, recipe.prompts)) or "none"
            raise InvalidRequest(
                f"prompt_name: the model has no {self.prompt_name[:64]!r}; it has {known}"
            )
        return recipe.prompts[self.prompt_name]

    def vectors(self, rows: Sequence[bytes], width: int) -> Vectors:
        """One row for each text, of the `dimensions` that were asked for."""
        vectors = np.frombuffer(bytearray().join(rows), "<f4").reshape(len(rows), width)
        if self.dimensions is None:
            return vectors
        kept = np.ascontiguousarray(vectors[:, : self.dimensions])
        lengths = np.linalg.norm(kept, axis=1, keepdims=True)
        unit: Vectors = kept / np.maximum(lengths, np.float32(1e-12))
        return unit

    def ranking(self, scores: Vectors) -> list[tuple[int, float]]:
        """The index and score of the best documents. Equal ones keep their order."""
        order = np.argsort(-scores[:, 0], kind="stable")[: self.top_n]
        return list(zip(order.tolist(), scores[order, 0].tolist(), strict=True))
