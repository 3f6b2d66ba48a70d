"""The bodies of OpenAI's embeddings, and of reranking as Cohere, Jina and vLLM have it."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, PlainValidator

from shoal.cluster.api.call import ALL
from shoal.cluster.api.openai.bodies import CountOrAll, Prompts
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Count, Positive
from shoal.engine.parsing import Json, OpenModel, WireModel
from shoal.engine.pooling.call import TextCall

_MEDIA = ("image", "image_url", "video", "audio")


def _documents(value: object) -> list[Json]:
    if isinstance(value, list):
        objects = [each if isinstance(each, dict) else {"text": each} for each in value]
        if any(name in each for each in objects for name in _MEDIA):
            raise ValueError("not supported; only a document's text can be ranked")
        if all(isinstance(each.get("text"), str) for each in objects):
            return objects
    raise ValueError('Input should be a list of texts, or of objects that have "text"')


class _DocumentObject(OpenModel):
    text: str


Documents = Annotated[
    list[Json], PlainValidator(_documents, json_schema_input_type=list[str | _DocumentObject])
]


class TextsBody(WireModel):
    UNSUPPORTED: ClassVar[Mapping[str, str]] = {
        "messages": "give texts",
        "max_chunks_per_doc": "a document is scored whole; split it first, or set truncate",
    }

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
    # vLLM's, which its clients may spell out. Only their defaults can be honoured.
    add_special_tokens: Literal[True] = True
    use_activation: Literal[True] = True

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
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"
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
    rank_fields: list[Literal["text"]] = Field(["text"])
    instruction: str | None = None  # vLLM's name for `prompt`

    def to_call(self) -> TextCall:
        shared = self._shared_fields()
        if self.instruction:
            if self.prompt is not None or self.prompt_name is not None:
                raise InvalidRequest("instruction: give only one of it, prompt and prompt_name")
            shared["prompt"] = self.instruction
        return TextCall(
            [each["text"] for each in self.documents],
            self.query,
            "documents",
            top_n=self.top_n or None,
            kept_document_tokens=self.max_tokens_per_doc or None,
            **shared,
        )
