"""Request bodies, as OpenAI and vLLM define them, and the calls that they mean.

Fields of a generating body that are not declared here are options, by `GenerationConfig`'s names.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, ConfigDict, Field, PlainValidator

from shoal.cluster.api.call import ALL, Call, Prompt
from shoal.cluster.api.openai.shapes import ShapeFields
from shoal.cluster.api.options import is_option, read_options
from shoal.cluster.api.settings import Limits
from shoal.engine.chat.conversation import Chat
from shoal.engine.chat.tool_choice import read_tool_choice
from shoal.engine.chat.wire import Message, Tool
from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import INT32_MAX, Count, Options, Positive, Text, having
from shoal.engine.options.traits import WireName
from shoal.engine.parsing import Json, WireModel

_COMPLETION_DEFAULTS = Options(do_sample=True, max_new_tokens=16)
_CHAT_DEFAULTS = Options(do_sample=True)

# Fields of OpenAI's or vLLM's that Shoal cannot honour, and why.
_UNSUPPORTED = {
    "suffix": "write the model's fill-in-the-middle tokens into the prompt",
    "audio": "the output is text",
    "functions": "use tools",
    "function_call": "use tool_choice",
    "moderation": "no moderation model is served",
    "verbosity": "no served model has such a setting",
    "web_search_options": "the server reaches nothing but the model",
    "chat_template": "the server never runs a client's template; start it with --chat-template",
    "logprob_token_ids": "use logprobs, or allowed_token_ids with processed_logprobs",
    "prompt_embeds": "embeddings would bypass the prefix cache",
}


def _prompts(value: object) -> list[Prompt]:
    def is_ids(item: object) -> bool:
        return isinstance(item, list) and set(map(type, item)) <= {int}

    if isinstance(value, str) or is_ids(value):
        value = [value]
    if not (isinstance(value, list) and all(isinstance(p, str) or is_ids(p) for p in value)):
        raise ValueError("Input should be text, token ids, or a list of either")
    return value


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("Input should be 1 or more, or -1 for as many as fit")
    return count


CountOrAll = Annotated[int, Field(ge=ALL, le=INT32_MAX)]
Prompts = Annotated[
    list[Prompt],
    PlainValidator(_prompts, json_schema_input_type=Prompt | list[str] | list[list[int]]),
]
TokenLimit = Annotated[int, Field(ge=0)]


class StreamOptions(WireModel):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False


class GeneratingBody(ShapeFields):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    min_tokens: Count | None = None
    n: Positive | None = None
    best_of: Positive | None = None
    stop: Text | list[Text] | None = None
    use_beam_search: bool = False
    bad_words: list[str] = Field([])
    negative_prompt: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: Annotated[CountOrAll, AfterValidator(_not_zero)] | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: CountOrAll | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    request_id: str | None = None

    # Bookkeeping and hints, which change no answer
    user: str | None = None
    metadata: Json | None = None
    store: bool | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Json | None = None
    prompt_cache_retention: str | None = None
    prediction: Json | None = None
    session_id: str | None = None
    guided_decoding_backend: str | None = None
    spaces_between_special_tokens: bool | None = None  # the tokenizer's own spacing is kept

    # vLLM's, at the one value that says what Shoal does
    stream_interval: Literal[1] = 1
    watermarking: Literal[False] = False

    @classmethod
    def takes_extra(cls, name: str) -> bool:
        return name in _UNSUPPORTED or is_option(name)

    def _options(self, limits: Limits, **own: Any) -> Options:
        values = dict(self.model_extra or {})
        for name in values.keys() & _UNSUPPORTED.keys():
            if values.pop(name) not in ("", []):
                raise InvalidRequest(f"{name}: not supported; {_UNSUPPORTED[name]}")
        own |= {name: getattr(self, wire.name) for name, wire in having(WireName)}
        own["stop"] = own.pop("stop_strings")  # given beside `stop_strings`, both count
        own["structured_output"] = self._shape()
        if self.max_completion_tokens is not None:
            own["max_new_tokens"] = self.max_completion_tokens
        if self.use_beam_search:
            own |= {"num_beams": self.best_of or self.n, "do_sample": False}
        elif self.best_of not in (None, 1, self.n):
            raise InvalidRequest("best_of: not supported unless it equals n; use num_beams")
        for name, value in own.items():
            if value is not None and values.setdefault(name, value) != value:
                raise InvalidRequest(f"{name}: it is given twice, with different values")
        return read_options(values, limits)

    def _call(
        self, limits: Limits, defaults: Options, alternatives: dict[str, int | None], **source: Any
    ) -> Call:
        wants_all = tuple(name for name, count in alternatives.items() if count == ALL)
        options = self._options(limits, **alternatives | dict.fromkeys(wants_all))
        return Call(
            **source,
            model=self.model,
            options=options,
            protocol_defaults=defaults,
            add_special_tokens=self.add_special_tokens,
            kept_tokens=self.truncate_prompt_tokens,
            cut_side=self.truncation_side,
            wants_all=wants_all,
            negative_prompt=self.negative_prompt,
            bad_words=self.bad_words,
        )

    def to_call(self, limits: Limits) -> Call:
        raise NotImplementedError


class CompletionBody(GeneratingBody):
    prompt: Prompts
    echo: bool = False
    logprobs: CountOrAll | None = None

    def to_call(self, limits: Limits) -> Call:
        of_prompt = self.prompt_logprobs
        if self.echo and self.logprobs is not None:
            if of_prompt not in (None, self.logprobs):
                raise InvalidRequest("prompt_logprobs: with echo, it must equal logprobs")
            of_prompt = self.logprobs
        alternatives = {"logprobs": self.logprobs, "prompt_logprobs": of_prompt}
        return self._call(limits, _COMPLETION_DEFAULTS, alternatives, prompts=self.prompt)


class ChatFields(WireModel):
    messages: list[Message] = Field([])
    tools: list[Tool] = Field([])
    tool_choice: Json | str = "auto"
    parallel_tool_calls: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = Field({})
    documents: list[dict[str, str]] | None = None

    def to_chat(self) -> Chat:
        mode, tools, named = read_tool_choice(self.tool_choice, self.tools)
        documents = {} if self.documents is None else {"documents": self.documents}
        return Chat(
            self.messages,
            tools,
            tool_choice=mode,
            named_tool=named,
            parallel_tool_calls=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs | documents,
        )


class ChatBody(ChatFields, GeneratingBody):
    model_config = ConfigDict(extra="allow")

    messages: list[Message] = Field(min_length=1)
    logprobs: bool = False
    top_logprobs: CountOrAll | None = None
    modalities: list[Literal["text"]] = Field(["text"])
    echo: bool = False
    include_reasoning: bool = True

    @property
    def echoed(self) -> str:
        """The last message, if the reply goes on in its role."""
        last = self.messages[-1]
        goes_on = last.role == "assistant" or self.add_generation_prompt is False
        is_echoed = self.echo and (goes_on or self.continue_final_message)
        return str(last.content or "") if is_echoed else ""

    def to_call(self, limits: Limits) -> Call:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs: it needs logprobs to be true")
        of_reply = self.top_logprobs or 0 if self.logprobs else None
        alternatives = {"logprobs": of_reply, "prompt_logprobs": self.prompt_logprobs}
        call = self._call(limits, _CHAT_DEFAULTS, alternatives, chat=self.to_chat())
        if len(self.echoed) * call.options.num_choices > limits.max_body_size:
            raise InvalidRequest("echo: its copies would be over limits.max_body_size")
        return call


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False

    def to_call(self) -> Call:
        if (self.prompt is None) == (not self.messages):
            raise InvalidRequest("give either prompt or messages")
        return Call(
            prompts=[] if self.prompt is None else [self.prompt],
            chat=self.to_chat() if self.messages else None,
            model=self.model,
            add_special_tokens=self.add_special_tokens,
        )


class DetokenizeBody(WireModel):
    tokens: list[int]
    model: str | None = None
    skip_special_tokens: bool = False
