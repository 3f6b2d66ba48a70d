"""How the fronts are set up. The server's config extends this."""

import re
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

_UNFILLED = re.compile(
    r".*(\$\{.*\}|\$\(.*\)|\{\{.*\}\}).*|\$\{.*|%[A-Z_]+%|~|null|None"
    r"|\$[A-Z_][A-Z_0-9]*|\$(?i:\w*(key|token|secret)\w*)"
)
_HOST = re.compile(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[1-9]\d{0,4})?")


def _one_or_many(value: object) -> object:
    """Flags and variables give one string, and YAML may read a key of digits as a number."""
    values = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [str(item) if type(item) is int else item for item in values]


def _fits_a_header(key: str) -> str:
    if not (key.isascii() and key.isprintable()) or " " in key:
        raise ValueError("a key is printable ASCII with no spaces")
    if _UNFILLED.fullmatch(key):
        raise ValueError("it holds a placeholder, not a key; variables are not expanded here")
    return key


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _as_hosts(hosts: list[str]) -> list[str]:
    for host in hosts:
        if not _HOST.fullmatch(host):
            raise ValueError(f"{host!r} is not HOST or HOST:PORT; give no scheme, path or wildcard")
    return hosts


Name = Annotated[str, Field(min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_one_or_many), BeforeValidator(_split_commas)]
Keys = Annotated[
    list[Annotated[Name, AfterValidator(_fits_a_header)]],
    BeforeValidator(_one_or_many),
    BeforeValidator(_split_commas),
]


class Tenant(BaseModel):
    """Keys that share a prefix cache, a fair share and these limits."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    api_key: Keys = Field(min_length=1, repr=False, description="The tenant's API keys.")
    weight: float = Field(
        1,
        ge=0.001,
        le=1000,
        description="The tenant's share of the replicas, relative to the others'.",
    )
    max_running: int | None = Field(
        None, ge=1, description="Sequences that the tenant may have open."
    )
    tokens_per_minute: int | None = Field(
        None, ge=1, description="Prompt and output tokens that it may use."
    )


TenantName = Annotated[str, Field(pattern=r"^[\w.@+-][\w.@+ -]{0,63}$")]


class Limits(BaseModel):
    """The most that one call may ask for. A refusal names the limit."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    max_body_size: Size = Field(
        16 * 2**20,
        description="One HTTP body or gRPC message, with its options once for each prompt.",
    )
    max_prompts: int = Field(512, ge=1, description="Prompts in one call.")
    max_prompt_chars: int = Field(2**22, ge=1, description="Characters in a prompt or a chat.")
    max_prompt_tokens: int = Field(
        2**20, ge=1, description="Tokens in a prompt that is only tokenized, and not run."
    )
    max_messages: int = Field(2**14, ge=1, description="Messages in a chat.")
    max_choices: int = Field(128, ge=1, description="`n`, or `num_return_sequences`.")
    max_sequences: int = Field(2048, ge=1, description="Prompts times choices or beams.")
    max_watermarked: int = Field(
        8, ge=1, description="Sequences in a call with `watermarking_config`."
    )
    max_beams: int = Field(64, ge=1, description="`num_beams`.")
    max_logprobs: int = Field(100, ge=0, description="Alternatives reported per token.")
    max_prompt_logprobs: int = Field(
        2**22,
        ge=0,
        description="Log-probabilities of prompt tokens in one reply, with every alternative.",
    )
    max_reply_logprobs: int = Field(
        2**20,
        ge=0,
        description="Log-probabilities of generated tokens in a reply that is not streamed.",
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
    max_images: int = Field(100, ge=0, description="Images in a chat.")
    max_image_size: Size = Field(10 * 2**20, description="The file of one image.")
    max_image_pixels: int = Field(2**26, ge=1, description="Pixels in one image.")
    max_total_pixels: int = Field(2**29, ge=1, description="Pixels in all the images of a chat.")
    max_held_image_size: Size = Field(
        400 * 2**20, description="The image files of all the calls that are open at one gateway."
    )
    max_connections: int = Field(
        8192, ge=1, description="Connections to one gateway, for each protocol."
    )
    max_proxied_stream_size: Size = Field(
        2**26, description="One stream's bytes behind Serve's proxy, which may hold them all."
    )


class AnswerSettings(BaseModel):
    """Those that belong to one model."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    served_model_name: Names = Field(
        [], description="Names that requests may give as `model`. Unset, the model's own."
    )
    chat_template: str | None = Field(
        None, min_length=1, description="A Jinja file or text that replaces the model's template."
    )
    tool_format: Literal["auto", "hermes", "llama"] = Field(
        "auto",
        description="How the model writes tool calls: hermes, llama, or auto to learn it.",
    )
    reasoning_format: Literal["auto", "none", "think"] = Field(
        "auto",
        description="How the model marks reasoning: none, think for <think>, or auto to learn it.",
    )
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description="Variables for the chat template. A request's own replace them by name."
    )
    generation_defaults: dict[str, Any] | str = Field(
        {}, description="Default options: inline, or the path of a saved GenerationConfig."
    )


class ApiSettings(AnswerSettings):
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port.")
    grpc_port: int = Field(9000, ge=0, le=65535, description="The gRPC port.")

    api_key: Keys = Field(
        [], repr=False, description="Keys that may use the model. Each is a tenant."
    )
    tenants: dict[TenantName, Tenant] = Field(
        {}, repr=False, description="Groups of keys, by name, with their weights and limits."
    )
    admin_key: Keys = Field(
        [], repr=False, description="Keys that may also drain replicas and load weights."
    )
    metrics_key: Keys = Field([], repr=False, description="Keys that open /metrics alone.")
    tls_cert: Path | None = Field(None, description="A PEM certificate chain, for both protocols.")
    tls_key: Path | None = Field(None, description="The PEM private key of `tls_cert`.")
    cors_origins: Names = Field([], description="Origins that browsers may call from, or *.")
    image_hosts: Annotated[Names, AfterValidator(_as_hosts)] = Field(
        [], description="Hosts from which images may be fetched, each as HOST or HOST:PORT."
    )
    limits: Limits = Field(
        Limits.model_validate({}), description="The most that one call may ask for."
    )

    unknown_fields: Literal["refuse", "ignore"] = Field(
        "refuse", description="What to do with a request field that Shoal does not know."
    )

    log_requests: bool = Field(True, description="Print one JSON line per request.")
    log_prompts: bool = Field(False, description="Put the start of each prompt in that line.")

    @model_validator(mode="after")
    def _whole_key_pair(self) -> Self:
        if (self.tls_cert is None) != (self.tls_key is None):
            raise ValueError("set both tls_cert and tls_key, or neither")
        return self

    @model_validator(mode="after")
    def _one_tenant_for_each_key(self) -> Self:
        owners: dict[str, str] = {}
        for name, tenant in self.tenants.items():
            if re.fullmatch(r"(key|admin|metrics)-\d+", name):
                raise ValueError(f"tenants: {name!r} is what a key with no tenant is called")
            for key in tenant.api_key:
                if owners.setdefault(key, name) != name:
                    raise ValueError(f"tenants: {owners[key]!r} and {name!r} have the same key")
        return self

    @property
    def needs_key(self) -> bool:
        return bool(self.api_key or self.tenants)
