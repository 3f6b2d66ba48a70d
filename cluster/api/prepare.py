"""Turns a call into the requests that replicas run: defaults, token ids, grammar and seed."""

import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import msgspec

from shoal.cluster.api import limits as limit_checks
from shoal.cluster.api.call import Call, Chat, Prompt
from shoal.cluster.api.chat import planning
from shoal.cluster.api.chat.reply_format import ReplyFormat
from shoal.cluster.api.limits import PromptTooLong
from shoal.cluster.api.model import ServedModel
from shoal.cluster.api.model_table import Listing
from shoal.cluster.api.settings import Limits
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.errors import InvalidRequest
from shoal.engine.messages import ChoiceProgress, Request
from shoal.engine.options.model import Options

_SEED_BITS = 52  # so that a JavaScript number holds one exactly
_WORDS_AT_ONCE = 256  # so that the limit on their tokens also bounds the tokenizer's memory


@dataclass(frozen=True, slots=True)
class Prepared:
    call: Call
    listing: Listing
    requests: list[Request]  # one for each prompt
    reply_format: ReplyFormat | None  # None if the text needs no parsing
    sent: list[ChoiceProgress] | None  # what a resuming client has of each choice

    @property
    def options(self) -> Options:
        return self.requests[0].options


def prepare(call: Call, listing: Listing, limits: Limits) -> Prepared:
    """Takes as long as the call is large, and may run on any thread."""
    model = listing.model
    options = model.defaults.fill(call.options, lowest=call.protocol_defaults)
    prompts = _checked_prompts(call, options, listing, limits)
    derived = _encoded_options(options, call, model.vocabulary, limits)
    limit_checks.check_copies(options, derived, len(prompts), limits)
    reply_format = None
    if call.chat is not None:
        shape = planning.output_shape(call.chat, options.structured_output, model)
        reply_format = planning.reply_format(call.chat, prompts[0], shape, model)
        derived["structured_output"] = shape
        if reply_format and reply_format.has_special_marker(model.vocabulary):
            derived["skip_special_tokens"] = False
    sent = resume = _resume(call, options, model.vocabulary)
    if sent and reply_format:  # parsers need the text from its start; `Answer` drops it again
        resume = [msgspec.structs.replace(progress, text_offset=0) for progress in sent]
    asked = call.options.model_copy(update=derived)
    opens_text = call.chat is not None and call.chat.opens_turn
    requests = []
    for ids in prompts:
        own = model.defaults.fill(asked, model.form.own_length(len(ids)), call.protocol_defaults)
        own = own.seeded(lambda: secrets.randbits(_SEED_BITS))
        request_id = secrets.token_hex(12)  # never the client's, which need not be unique
        requests.append(Request(request_id, ids, own, resume, call.elapsed_s, opens_text))
    return Prepared(call, listing, requests, reply_format, sent)


def _checked_prompts(
    call: Call, options: Options, listing: Listing, limits: Limits
) -> list[list[int]]:
    form, max_model_len = listing.model.form, listing.backend.max_model_len
    limit_checks.check_options(options, len(call.prompts) or 1, limits)
    form.check(options)
    prompts = []
    for ids in tokenize(call, listing.model, limits):
        if not ids:
            raise InvalidRequest("prompt: it is empty; give at least one token")
        needs_room = options.max_new_tokens != 0 and form.own_length(len(ids)) == len(ids)
        # Replicas know more, such as the size of their pools, and check again.
        if max_model_len is not None and len(ids) + needs_room > max_model_len:
            raise PromptTooLong(  # client libraries look for these words
                f"{'prompt' if call.chat is None else 'messages'}: the prompt is too long. It has"
                f" {len(ids)} tokens, and this model's maximum context length is {max_model_len}"
                f" tokens{', the output included' if needs_room else ''}"
            )
        prompts.append(ids)
    form.inputs(prompts[0], options)  # what it refuses must not reach the router
    limit_checks.check_scoring(options, sum(map(len, prompts)), limits)
    return prompts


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


def _encoded_options(
    options: Options, call: Call, vocabulary: Vocabulary, limits: Limits
) -> dict[str, object]:
    """The options that were given as text."""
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
    return update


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
