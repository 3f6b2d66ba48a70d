"""Turns a call into the requests that replicas run: defaults, token ids, grammar and seed."""

import math
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from shoal.cluster.api import limits as limit_checks
from shoal.cluster.api.call import Call, Chat, Prompt
from shoal.cluster.api.chat.reply_format import ReplyFormat
from shoal.cluster.api.chat.tools.formats import HERMES, ToolFormat
from shoal.cluster.api.chat.tools.grammar import tool_call_grammar
from shoal.cluster.api.limits import PromptTooLong
from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.settings import Limits
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.errors import InvalidRequest
from shoal.engine.messages import ChoiceProgress, Request
from shoal.engine.options.checkpoint_defaults import without_outgrown_limit
from shoal.engine.options.model import Options, StructuredOutput

_SEED_BITS = 52  # so that a JavaScript number holds one exactly
_TEXT_STOPS = ("stop_strings", "stop_regex", "stopping_criteria")
_WORDS_AT_ONCE = 256  # so that the limit on their tokens also bounds the tokenizer's memory
_PROMPT_TAIL = 8  # tokens enough to hold a reasoning marker and the whitespace after it


@dataclass(frozen=True, slots=True)
class Prepared:
    call: Call
    model: str  # the name to answer under
    requests: list[Request]  # one for each prompt
    reply_format: ReplyFormat | None  # None if the text needs no parsing
    sent: list[ChoiceProgress] | None  # what a resuming client has of each choice

    @property
    def options(self) -> Options:
        return self.requests[0].options


def prepare(call: Call, model: ServedModel, limits: Limits, max_model_len: int | None) -> Prepared:
    """Takes as long as the call is large, and may run on any thread."""
    name = model.resolve(call.model)
    options = call.options.with_implied_sampling().over(model.defaults, call.protocol_defaults)
    limit_checks.check_options(options, len(call.prompts) or 1, limits)
    model.form.check(options)
    prompts = []
    for ids in tokenize(call, model, limits):
        if not ids:
            raise InvalidRequest("prompt: it is empty; give at least one token")
        needs_room = options.max_new_tokens != 0 and model.form.own_length(len(ids)) == len(ids)
        # Replicas know more, such as the size of their pools, and check again.
        if max_model_len is not None and len(ids) + needs_room > max_model_len:
            raise PromptTooLong(  # client libraries look for these words
                f"{'prompt' if call.chat is None else 'messages'}: the prompt is too long. It has"
                f" {len(ids)} tokens, and this model's maximum context length is {max_model_len}"
                f" tokens{', the output included' if needs_room else ''}"
            )
        prompts.append(ids)
    model.form.inputs(prompts[0], options)  # what it refuses must not reach the router
    limit_checks.check_scoring(options, sum(map(len, prompts)), limits)
    options = _with_encoded_options(options, call, model.vocabulary, limits)
    limit_checks.check_copies(options, len(prompts), limits)
    reply_format = None
    if call.chat is not None:
        options = _with_tool_grammar(options, call.chat, model)
        reply_format = _reply_format(call.chat, prompts[0], options, model)
        if reply_format and reply_format.has_special_marker(model.vocabulary):
            options = options.model_copy(update={"skip_special_tokens": False})
    if options.structured_output:  # a default stop could break the document; its own is refused
        options = options.model_copy(update={n: getattr(call.options, n) for n in _TEXT_STOPS})
    sent = resume = _resume(call, options, model.vocabulary)
    if sent and reply_format:  # parsers need the text from its start; `Answer` drops it again
        resume = [msgspec.structs.replace(progress, text_offset=0) for progress in sent]
    opens_text = call.chat is not None and call.chat.opens_turn
    is_limit_asked = call.options.max_length is not None or model.has_own_max_length
    requests = []
    for ids in prompts:
        own = options.seeded(lambda: secrets.randbits(_SEED_BITS))
        if not is_limit_asked:
            own = without_outgrown_limit(own, model.form.own_length(len(ids)))
        request_id = secrets.token_hex(12)  # never the client's, which need not be unique
        requests.append(Request(request_id, ids, own, resume, call.elapsed_s, opens_text))
    return Prepared(call, name, requests, reply_format, sent)


def tokenize(call: Call, model: ServedModel, limits: Limits) -> Iterator[list[int]]:
    """The ids of each prompt, one at a time, so that the first bad one ends the work."""
    limit_checks.check_input(call, limits)
    sources: list[Prompt | Chat] = [*call.prompts] if call.chat is None else [call.chat]
    for source in sources:
        ids = _encode(source, model, call.add_special_tokens)
        yield ids if call.keep_last_tokens is None else ids[-call.keep_last_tokens :]


def _encode(source: Prompt | Chat, model: ServedModel, add_special: bool | None) -> list[int]:
    vocabulary = model.vocabulary
    if isinstance(source, str):
        return vocabulary.encode(source, add_special_tokens=add_special is not False)
    if isinstance(source, Chat):
        return model.template.encode(source, add_special_tokens=bool(add_special))
    vocabulary.check(source, "prompt")
    return source


def _with_encoded_options(
    options: Options, call: Call, vocabulary: Vocabulary, limits: Limits
) -> Options:
    """Add the options that were given as text."""
    update: dict[str, object] = {}
    if call.negative_prompt is not None:
        if call.options.negative_prompt_ids is not None:
            raise InvalidRequest("give negative_prompt or negative_prompt_ids, not both")
        ids = vocabulary.encode(call.negative_prompt, add_special_tokens=True)
        limit_checks.check_option_size(ids, "negative_prompt", limits)
        update["negative_prompt_ids"] = ids or None
    if call.bad_words:
        # A word is tokenized differently after a space.
        spellings = [space + word.lstrip() for word in call.bad_words for space in ("", " ")]
        spellings = [spelling for spelling in spellings if spelling.strip()]
        banned: list[list[int]] = []
        for start in range(0, len(spellings), _WORDS_AT_ONCE):
            banned += vocabulary.encode_each(spellings[start : start + _WORDS_AT_ONCE])
            limit_checks.check_option_size(banned, "bad_words", limits)
        update["bad_words_ids"] = [*(options.bad_words_ids or ()), *filter(None, banned)] or None
    return options.model_copy(update=update) if update else options


def _with_tool_grammar(options: Options, chat: Chat, model: ServedModel) -> Options:
    functions = [tool.function for tool in chat.tools]
    for name, count in Counter(function.name for function in functions).most_common(1):
        if count > 1:
            raise InvalidRequest(f"tools: {count} are named {name!r}")
    if chat.named_tool is not None:
        functions = [function for function in functions if function.name == chat.named_tool]
        if not functions:
            raise InvalidRequest(f"tool_choice: {chat.named_tool[:64]!r} is not one of the tools")
    if chat.tool_choice == "required" and not functions:
        raise InvalidRequest("tool_choice: 'required' needs tools")
    if chat.tool_choice == "none" or not functions:
        return options
    answer_schema, may_answer = None, chat.tool_choice == "auto"
    if shape := options.structured_output:
        answer_schema = {"type": "object"} if shape.json_object else shape.json_schema
        if answer_schema is None:
            raise InvalidRequest(
                "tools: they combine with JSON output, not a regex, choice or grammar"
            )
    elif may_answer:
        return options
    parallel = chat.parallel_tool_calls
    if parallel is None:  # a model that never learnt tools repeats a forced call without end
        parallel = model.template.knows_tools
    grammar = tool_call_grammar(
        _tool_format(chat, model),
        functions,
        parallel=parallel and chat.named_tool is None,
        added_ids=model.vocabulary.added_ids,
        or_else=answer_schema if may_answer else None,
    )
    return options.model_copy(update={"structured_output": StructuredOutput(grammar=grammar)})


def _tool_format(chat: Chat, model: ServedModel) -> ToolFormat:
    if model.template.tool_format is not None:
        return model.template.tool_format
    if chat.tool_choice == "required":
        return HERMES  # a grammar can force it on any model
    raise InvalidRequest(
        "tool_choice: 'auto' needs a model that writes tool calls in the Hermes or Llama JSON"
        " format; require or name a tool, or have the operator set tool_format"
    )


def _reply_format(
    chat: Chat, prompt_ids: list[int], options: Options, model: ServedModel
) -> ReplyFormat | None:
    # A grammar holds from the first token, which leaves the model no room to think.
    markers = None if options.structured_output else model.template.reasoning_markers
    tool_format = _tool_format(chat, model) if chat.tools and chat.tool_choice != "none" else None
    if markers is None and tool_format is None:
        return None
    thinking = False
    if markers is not None:
        tail = model.vocabulary.decode(prompt_ids[-_PROMPT_TAIL:])
        if chat.continue_final_message:
            tail = chat.messages[-1].content or ""
        thinking = tail.rfind(markers.opener) > tail.rfind(markers.closer)
        thinking &= chat.continue_final_message or tail.rstrip().endswith(markers.opener)
    names = frozenset(tool.function.name for tool in chat.tools)
    return ReplyFormat(markers, thinking, tool_format, names, chat.parallel_tool_calls is not False)


def _resume(call: Call, options: Options, vocabulary: Vocabulary) -> list[ChoiceProgress] | None:
    if call.resume is None:
        return None
    if not call.options.has_seed and options.samples:
        raise InvalidRequest("resume: set options.seed to the seed of the stream's replies")
    if len(call.resume) > options.num_choices:
        raise InvalidRequest(f"resume.choices: the request has only {options.num_choices}")
    if not 0 <= call.elapsed_s < math.inf:
        raise InvalidRequest("resume.elapsed_s: it must be a finite number, 0 or more")
    for progress in call.resume:
        vocabulary.check(progress.token_ids, "resume.choices")
        if progress.text_offset < 0:
            raise InvalidRequest("resume.choices: text_offset must be 0 or more")
    return call.resume + [ChoiceProgress([])] * (options.num_choices - len(call.resume))
