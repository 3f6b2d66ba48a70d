"""The bodies of OpenAI's embeddings, and of reranking as Cohere, Jina and vLLM have it."""

from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from shoal.cluster.api.call import ALL
from shoal.cluster.api.openai.bodies import CountOrAll, Prompts
from shoal.engine.options.model import Count, Positive
from shoal.engine.parsing import WireModel
from shoal.engine.pooling.call import TextCall


def _documents(value: object) -> list[str]:
    if isinstance(value, list):
        texts = [
            each["text"] if isinstance(each, dict) and [*each] == ["text"] else each
            for each in value
        ]
        if all(isinstance(text, str) for text in texts):
            return texts
    raise ValueError('Input should be a list of texts, or of objects that have only "text"')


class _DocumentObject(WireModel):
    text: str


Documents = Annotated[
    list[str], PlainValidator(_documents, json_schema_input_type=list[str | _DocumentObject])
]


class TextsBody(WireModel):
    model: str | None = None
    prompt_name: str | None = None
    prompt: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: CountOrAll | None = None
    truncation_side: Literal["left", "right"] | None = None
    priority: int | None = None
    cache_salt: str | None = None
    request_id: str | None = None
    user: str | None = None

    def _shared_fields(self) -> dict[str, Any]:
        same = ("model", "prompt_name", "prompt", "priority", "cache_salt")
        kept = self.truncate_prompt_tokens
        return {name: getattr(self, name) for name in same} | {
            "truncate": self.truncate or kept == ALL,
            "kept_tokens": None if kept == ALL else kept,
            "cut_side": self.truncation_side,
        }


class EmbeddingsBody(TextsBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Positive | None = None

    def to_call(self) -> TextCall:
        return TextCall(
            self.input, None, "input", dimensions=self.dimensions, **self._shared_fields()
        )


class RerankBody(TextsBody):
    query: str
    documents: Documents
    top_n: Count = 0  # all of them
    return_documents: bool = True
    max_tokens_per_doc: Count = 0

    def to_call(self) -> TextCall:
        return TextCall(
            self.documents,
            self.query,
            "documents",
            top_n=self.top_n or None,
            kept_document_tokens=self.max_tokens_per_doc or None,
            **self._shared_fields(),
        )
