"""The one options model behind HTTP, gRPC and Python.

Names are `GenerationConfig`'s wherever it has one. None means "inherit" while layers are merged
and "switched off" in the engine.
"""

import difflib
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Final, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.foreign import screen_foreign_options
from shoal.engine.options.traits import (
    BIASED_PHRASES,
    IDS,
    ONE_ID,
    PHRASES,
    Compiled,
    CutsText,
    Document,
    Limit,
    NeedsTokenizer,
    Rival,
    Trait,
    WireName,
)

T = TypeVar("T", bound=Trait)

INT32_MAX = 2**31 - 1
# llguidance's switch. Without it, the only \u escapes in a JSON string are control characters.
ANY_ESCAPE: Final = "json_allow_general_unicode_escapes"
_UNSEEDED = (None, -1, 2**64 - 1)  # clients send -1 for none, and gRPC cannot tell the last from it


def _listed(value: object) -> object:
    return [value] if isinstance(value, int | str) else value


def _distinct(token_ids: list[int]) -> list[int]:
    return list(dict.fromkeys(token_ids))


def _capped(value: object) -> object:
    """A limit is clamped to the context anyway, so `sys.maxsize` is as good as any large one."""
    return min(value, INT32_MAX) if isinstance(value, int) else value


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is not Unicode text") from None
    return text


def _pairs(value: object) -> object:
    return list(value.items()) if isinstance(value, Mapping) else value


def _named(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


Count = Annotated[int, Field(ge=0, le=INT32_MAX)]
Positive = Annotated[int, Field(ge=1, le=INT32_MAX)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Factor = Annotated[float, Field(gt=0)]
Text = Annotated[str, Field(min_length=1), AfterValidator(_encodable)]
Texts = Annotated[list[Text], BeforeValidator(_listed)]
NgramSize = Annotated[int, Field(ge=0, le=256)]  # a step's work grows with it
TokenId = Count
TokenIds = Annotated[list[TokenId], BeforeValidator(_listed), AfterValidator(_distinct)]
Phrase = Annotated[list[TokenId], Field(min_length=1)]
Bias = Annotated[float, Field(allow_inf_nan=True, lt=float("inf"))]  # -inf bans; NaN fails `lt`
BiasedPhrases = Annotated[list[tuple[Phrase, Bias]], BeforeValidator(_pairs)]


class _Model(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)


class Watermark(_Model):
    """transformers' `WatermarkingConfig`."""

    greenlist_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.25
    bias: float = 2.0
    hashing_key: Annotated[int, Field(ge=0, lt=2**63)] = 15485863
    seeding_scheme: Literal["lefthash", "selfhash"] = "lefthash"
    context_width: Annotated[int, Field(ge=1, le=64)] = 1


class SynthIdWatermark(_Model):
    """transformers' `SynthIDTextWatermarkingConfig`."""

    ngram_len: Annotated[int, Field(ge=2, le=64)]
    keys: Annotated[list[Count], Field(min_length=1, max_length=64)]
    context_history_size: Annotated[int, Field(ge=1, le=2**16)] = 1024
    sampling_table_seed: Count = 0
    sampling_table_size: Annotated[int, Field(ge=1, le=2**24)] = 2**16
    skip_first_ngram_calls: bool = False
    debug_mode: bool = False


class PluginCall(_Model):
    """Code that the operator registered, reached by name."""

    name: Text
    args: dict[str, JsonValue] = {}


class StructuredOutput(_Model):
    """The shape that the output must have. Exactly one field beside `lenient` is set."""

    json_schema: dict[str, JsonValue] | None = None
    json_object: Literal[True] | None = None
    regex: Text | None = None
    choice: Annotated[list[Text], Field(min_length=1)] | None = None
    grammar: Text | None = None  # Lark or GBNF
    lenient: bool = False  # pass over what no grammar can express of `json_schema`

    @model_validator(mode="after")
    def _exactly_one(self) -> Self:
        kinds = {name: value for name, value in self if name != "lenient"}
        if sum(value is not None for value in kinds.values()) != 1:
            raise ValueError(f"set exactly one of {', '.join(kinds)}")
        return self

    @property
    def schema_if_json(self) -> dict[str, Any] | None:
        """Less any `x-guidance`, which could switch off validation or the bound on whitespace."""
        if self.json_schema is None:
            return {"type": "object"} if self.json_object else None
        return {k: v for k, v in self.json_schema.items() if k != "x-guidance"} or {"title": "any"}


PluginCalls = Annotated[
    list[Annotated[PluginCall, BeforeValidator(_named)]] | None,
    Compiled(),
    Document(),
    Limit("max_plugins", "plug-ins", len),
]
Alternatives = Annotated[Count | None, Limit("max_logprobs", "alternatives")]


class Options(_Model):
    """Everything that a request can ask of decoding."""

    # Length and stopping. 0 new tokens only scores the prompt.
    max_new_tokens: Annotated[
        Annotated[Count, BeforeValidator(_capped)] | None,
        WireName("max_tokens"),
        Rival("max_length"),
    ] = None
    max_length: Annotated[Positive, BeforeValidator(_capped)] | None = None
    min_new_tokens: Annotated[Count | None, WireName("min_tokens"), Rival("min_length")] = None
    min_length: Count | None = None
    max_time: Annotated[float, Field(ge=0)] | None = None
    eos_token_id: Annotated[TokenIds | None, IDS] = None
    ignore_eos: bool | None = None
    stop_token_ids: Annotated[TokenIds | None, IDS] = None
    stop_strings: Annotated[
        Texts | None,
        WireName("stop"),
        NeedsTokenizer(),
        Limit("max_stop_strings", "strings", len),
        Limit("max_stop_length", "characters", lambda texts: max(map(len, texts))),
    ] = None
    stop_regex: Annotated[
        Text | None,
        NeedsTokenizer(),
        Compiled(),
        Limit("max_stop_length", "characters", len),
    ] = None
    include_stop_str_in_output: bool | None = None
    thinking_token_budget: Count | None = None  # of a chat's reply; then its answer must begin

    # Strategy
    do_sample: bool | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    num_return_sequences: Annotated[
        Positive | None, WireName("n"), Limit("max_choices", "choices")
    ] = None
    num_beams: Annotated[Positive | None, Limit("max_beams", "beams")] = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    guidance_scale: float | None = None
    negative_prompt_ids: Annotated[Phrase | None, IDS] = None
    token_healing: Annotated[bool | None, NeedsTokenizer()] = None

    # Sampling filters
    temperature: Annotated[float, Field(ge=0)] | None = None  # 0 is greedy
    top_k: Annotated[int, Field(ge=-1, le=INT32_MAX)] | None = None  # 0 and -1 keep all
    top_p: Fraction | None = None
    min_p: Fraction | None = None
    top_h: Annotated[float, Field(gt=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] | None = None
    epsilon_cutoff: Annotated[float, Field(ge=0, lt=1)] | None = None
    eta_cutoff: Annotated[float, Field(ge=0, lt=1)] | None = None

    # Other changes to the logits
    repetition_penalty: Factor | None = None
    encoder_repetition_penalty: Factor | None = None
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] | None = None
    no_repeat_ngram_size: NgramSize | None = None
    encoder_no_repeat_ngram_size: NgramSize | None = None
    bad_words_ids: Annotated[list[Phrase] | None, PHRASES] = None
    sequence_bias: Annotated[BiasedPhrases | None, BIASED_PHRASES] = None
    logit_bias: Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None, IDS] = (
        None
    )
    allowed_token_ids: Annotated[Annotated[TokenIds, Field(min_length=1)] | None, IDS] = None
    suppress_tokens: Annotated[TokenIds | None, IDS] = None
    begin_suppress_tokens: Annotated[TokenIds | None, IDS] = None
    forced_bos_token_id: Annotated[TokenId | None, ONE_ID] = None
    forced_eos_token_id: Annotated[TokenIds | None, IDS] = None
    exponential_decay_length_penalty: tuple[Count, Factor] | None = None
    remove_invalid_values: bool | None = None
    renormalize_logits: bool | None = None
    watermarking_config: Annotated[SynthIdWatermark | Watermark | None, Compiled()] = None
    structured_output: Annotated[
        StructuredOutput | None, NeedsTokenizer(), Compiled(), Document()
    ] = None

    # Special tokens
    bos_token_id: TokenId | None = None
    pad_token_id: TokenId | None = None
    decoder_start_token_id: Annotated[TokenId | None, ONE_ID] = None

    # Speculation, which changes the speed and never the output
    prompt_lookup_num_tokens: Count | None = None
    max_matching_ngram_size: Annotated[int, Field(ge=1, le=64)] | None = None
    assistant_model: Text | None = None  # a name that the operator registered
    assistant_early_exit: Positive | None = None
    num_assistant_tokens: Positive | None = None
    num_assistant_tokens_schedule: (
        Literal["constant", "heuristic", "heuristic_transient"] | None
    ) = None
    assistant_confidence_threshold: Fraction | None = None

    # Registered code
    logits_processors: PluginCalls = None
    stopping_criteria: Annotated[PluginCalls, CutsText()] = None

    # What comes back
    logprobs: Alternatives = None  # for each generated token; 0 gives the chosen one alone
    prompt_logprobs: Alternatives = None
    processed_logprobs: bool | None = None
    skip_special_tokens: bool | None = None  # unset skips them

    # Scheduling
    priority: Annotated[int, Field(ge=-INT32_MAX, le=INT32_MAX)] | None = None  # lower runs first
    cache_salt: Text | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Build from any mix of our names and `GenerationConfig`'s, or raise `InvalidRequest`."""
        given = screen_foreign_options({k: v for k, v in values.items() if v is not None})
        for name in given.keys() - cls.model_fields.keys():
            close = difflib.get_close_matches(name[:64], cls.model_fields, n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise InvalidRequest(f"unknown option {name[:64]!r}{hint}")
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise InvalidRequest(describe(error)) from None

    def in_use(self, kind: type[T]) -> list[tuple[str, Any, T]]:
        """The name, value and trait of each option that has such a trait and is switched on."""
        return [
            (name, value, trait) for name, trait in having(kind) if (value := getattr(self, name))
        ]

    def to_json(self) -> str:
        """The options that are set, as they travel to a replica."""
        return json.dumps(self.model_dump(exclude_none=True, warnings=False))

    def with_implied_sampling(self) -> Self:
        """Whoever sets a positive temperature wants to sample, whatever a lower layer says."""
        if self.do_sample is None and self.temperature:
            return self.model_copy(update={"do_sample": True})
        return self

    def seeded(self, draw: Callable[[], int]) -> Self:
        return self if self.has_seed else self.model_copy(update={"seed": draw()})

    def over(self, *defaults: "Options") -> Self:
        """Fill each unset option from the first of `defaults` that sets it."""
        merged = {name: value for name, value in self if value is not None}
        for layer in defaults:
            inherited = {name: value for name, value in layer if value is not None}
            for name, rival in having(Rival):
                if (pair := {name, rival.name}) & merged.keys():
                    inherited = {k: v for k, v in inherited.items() if k not in pair}
            merged = inherited | merged
        return self.model_copy(update=merged)

    @property
    def has_seed(self) -> bool:
        return self.seed not in _UNSEEDED

    @property
    def samples(self) -> bool:
        return bool(self.do_sample) and self.temperature != 0

    @property
    def is_stepwise(self) -> bool:
        """Whether its processors gather state from every call, and so must see each step again."""
        has_memory = isinstance(self.watermarking_config, SynthIdWatermark)
        return bool(self.logits_processors) or has_memory

    @property
    def num_choices(self) -> int:
        return self.num_return_sequences or 1

    @property
    def num_sequences(self) -> int:
        return max(self.num_choices, self.num_beams or 1)


def having(kind: type[T]) -> list[tuple[str, T]]:
    """The name and trait of each option that has such a trait."""
    return _traits().get(kind, [])


@cache
def _traits() -> dict[type, list[tuple[str, Any]]]:
    by_kind: dict[type, list[tuple[str, Any]]] = {}
    for name, field in Options.model_fields.items():
        for trait in field.metadata:
            by_kind.setdefault(type(trait), []).append((name, trait))
    return by_kind


def with_stop_merged(values: Mapping[str, Any]) -> dict[str, Any]:
    """`stop` is another name for `stop_strings`. Given both, both count."""
    merged = dict(values)
    if (stop := merged.pop("stop", None)) is not None:
        given = [item for item in (stop, merged.get("stop_strings")) if item is not None]
        merged["stop_strings"] = [text for item in given for text in _one_or_many(item)]
    return merged


def _one_or_many(value: object) -> Iterable[object]:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return value
    return [value]


def describe(error: ValidationError) -> str:
    """The first fault of a pydantic error, as one line that names the field."""
    first = error.errors(include_url=False)[0]
    path = ".".join(str(part)[:64] for part in first["loc"] if "[" not in str(part))
    message = first["msg"].removeprefix("Value error, ")
    return f"{ascii(path)[1:-1]}: {message}" if path else message
