"""The fields by which OpenAI's and vLLM's clients ask for a structured output."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from shoal.engine.errors import InvalidRequest
from shoal.engine.parsing import Json, WireModel, json_object


def _parsed_schema(value: object) -> object:
    return json_object(value, "the schema") if isinstance(value, str) else value


Schema = Annotated[Json, BeforeValidator(_parsed_schema, json_schema_input_type=Json | str)]


class NamedSchema(WireModel):
    name: str = ""
    description: str = ""
    body: Json = Field({"type": "object"}, alias="schema")
    strict: bool = False


class ResponseFormat(WireModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def shape(self) -> Json | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequest("response_format.json_schema: Field required")
        return {"json_schema": self.json_schema.body, "lenient": not self.json_schema.strict}


class StructuredOutputs(WireModel):
    json_schema: Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    # vLLM's clients may spell its defaults out.
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False


class ShapeFields(WireModel):
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def _shape(self) -> Json | None:
        guided = {
            "json_schema": self.guided_json,
            "regex": self.guided_regex,
            "choice": self.guided_choice,
            "grammar": self.guided_grammar,
        }
        shapes = [{kind: value} for kind, value in guided.items() if value is not None]
        if self.structured_outputs is not None:
            shapes.append({k: v for k, v in self.structured_outputs if v not in (None, False)})
        if self.response_format and (shape := self.response_format.shape()):
            shapes.append(shape)
        if len(shapes) > 1:
            raise InvalidRequest("give one of response_format, structured_outputs and guided_*")
        return shapes[0] if shapes else None
