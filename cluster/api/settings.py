"""How the fronts are set up. The server's config extends this."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)

from shoal.engine.settings import Size


def _one_or_many(value: object) -> object:
    """Flags and variables give one string, and YAML may read a key of digits as a number."""
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [str(item) if type(item) is int else item for item in values]


def _fits_a_header(key: str) -> str:
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise ValueError("a key is printable ASCII with no spaces")
    return key


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_one_or_many), BeforeValidator(_split_commas)]
Keys = Annotated[
    list[Annotated[Name, AfterValidator(_fits_a_header)]],
    BeforeValidator(_one_or_many),
    BeforeValidator(_split_commas),
]


class Limits(BaseModel):
    """The most that one call may ask for. A refusal names the limit."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_body_size: Size = Field(
        16 * 2**20,
        description="One HTTP body or gRPC message, with its options once for each prompt.",
    )
    max_prompts: int = Field(512, ge=1, description="Prompts in one call.")
    max_prompt_chars: int = Field(2**22, ge=1, description="Characters in a prompt or a chat.")
    max_messages: int = Field(2**14, ge=1, description="Messages in a chat.")
    max_choices: int = Field(128, ge=1, description="`n`, or `num_return_sequences`.")
    max_sequences: int = Field(2048, ge=1, description="Prompts times choices or beams.")
    max_watermarked: int = Field(8, ge=1, description="The same, with `watermarking_config`.")
    max_beams: int = Field(64, ge=1, description="`num_beams`.")
    max_logprobs: int = Field(100, ge=0, description="Alternatives reported per token.")
    max_prompt_logprobs: int = Field(
        2**22,
        ge=0,
        description="Log-probabilities of prompt tokens in one reply, with every alternative.",
    )
    max_stop_strings: int = Field(64, ge=0, description="Stop strings in one call.")
    max_stop_length: int = Field(
        1024, ge=1, description="Characters in a stop string, a stop pattern or a bad word."
    )
    max_bad_words: int = Field(4096, ge=0, description="Strings in `bad_words`.")
    max_plugins: int = Field(16, ge=0, description="Processors, or criteria, named in one call.")
    max_option_items: int = Field(
        2**18,
        ge=1,
        description="Token ids in one option, such as `bad_words_ids`, or of `bad_words`.",
    )
    max_tools: int = Field(512, ge=0, description="Tools offered in one call.")
    max_schema_size: Size = Field(
        2**20, description="A schema, grammar, regex or list of choices, or all the tools."
    )
    max_schema_depth: int = Field(64, ge=1, le=200, description="Nesting of a schema.")


class ApiSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port.")
    grpc_port: int = Field(9000, ge=0, le=65535, description="The gRPC port.")
    served_model_name: Names = Field(
        [], description="Names that requests may give as `model`. Unset, the model's own."
    )

    api_key: Keys = Field([], repr=False, description="Keys that open every route.")
    admin_key: Keys = Field(
        [], repr=False, description="If set, only these keys may drain a replica."
    )
    metrics_key: Keys = Field([], repr=False, description="Keys that open /metrics alone.")
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, for both protocols.")
    tls_key: Path | None = Field(None, description="The PEM private key of `tls_cert`.")
    cors_origins: Names = Field([], description="Origins that browsers may call from, or *.")
    limits: Limits = Field(
        Limits.model_validate({}), description="The most that one call may ask for."
    )

    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file or text that replaces the model's template."
    )
    tool_format: Literal["auto", "hermes", "llama"] = Field(
        "auto",
        description="How the model writes tool calls: hermes, llama, or auto to read the template.",
    )
    generation_defaults: dict[str, Any] | str = Field(
        {}, description="Default options: inline, or the path of a saved GenerationConfig."
    )

    log_requests: bool = Field(True, description="Print one JSON line per request.")
    log_prompts: bool = Field(False, description="Put the start of each prompt in that line.")

    @model_validator(mode="after")
    def _whole_key_pair(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("set both tls_cert and tls_key, or neither")
        return self
