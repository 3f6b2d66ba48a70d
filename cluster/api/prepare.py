"""Turns a call into the requests that replicas run: defaults, token ids, grammar and seed."""

import math
import secrets
from dataclasses import dataclass

from shoal.cluster.api import limits as limit_checks
from shoal.cluster.api.call import Call
from shoal.cluster.api.caller import ANYONE, Caller
from shoal.cluster.api.model_table import Listing
from shoal.cluster.api.prompts import room_for, tokenize
from shoal.cluster.api.settings import Limits
from shoal.cluster.api.vocabulary import Vocabulary
from shoal.engine.chat.planning import plan_reply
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
    sent: list[ChoiceProgress] | None  # what a resuming client has of each choice

    @property
    def options(self) -> Options:
        return self.requests[0].options

    @property
    def num_other_tokens(self) -> int:
        """What a replica must read beside the prompts."""
        resumed = sum(len(progress.token_ids) for progress in self.sent or ())
        return resumed + len(self.requests) * len(self.options.negative_prompt_ids or ())

    @property
    def num_sequences(self) -> int:
        return sum(request.num_places for request in self.requests)


def prepare(call: Call, listing: Listing, limits: Limits, caller: Caller = ANYONE) -> Prepared:
    """Takes as long as the call is large, and may run on any thread."""
    model = listing.model
    call = call.for_vocabulary(model.vocabulary.size)
    options = model.defaults.fill(call.options, lowest=call.protocol_defaults)
    prompts = _checked_prompts(call, options, listing, limits)
    derived = _encoded_options(options, call, listing, limits)
    limit_checks.check_copies(options, derived, len(prompts), limits)
    plan = plan_reply(call.chat, prompts[0], model.template) if call.chat else None
    if call.options.thinking_token_budget is not None and call.chat is None:
        raise InvalidRequest("thinking_token_budget: it needs messages, not a prompt")
    sent = _resume(call, options, model.vocabulary)
    derived["cache_salt"] = caller.salted(options.cache_salt)
    share = caller.share(options.priority or 0)
    asked = call.options.model_copy(update=derived)
    opens_text = call.chat is not None and call.chat.opens_turn
    images = model.template.place_images(call.chat, prompts[0])
    requests = []
    for ids in prompts:
        length, must_call = model.form.own_length(len(ids)), bool(plan and plan.must_call)
        own = model.defaults.fill(asked, length, call.protocol_defaults, must_call)
        own = own.seeded(lambda: secrets.randbits(_SEED_BITS))
        request_id = secrets.token_hex(12)  # never the client's, which need not be unique
        requests.append(
            Request(
                request_id,
                ids,
                own,
                sent,
                call.elapsed_s,
                opens_text,
                share,
                plan,
                listing.adapter,
                images,
            )
        )
    return Prepared(call, listing, requests, sent)


def _checked_prompts(
    call: Call, options: Options, listing: Listing, limits: Limits
) -> list[list[int]]:
    form, field = listing.model.form, "prompt" if call.chat is None else "messages"
    room = room_for(field, listing.backend.max_model_len, limits)
    limit_checks.check_options(options, len(call.prompts) or 1, limits)
    form.check(options)
    prompts = []
    for ids in tokenize(call, listing.model, room, limits):
        if not ids:
            raise InvalidRequest("prompt: it is empty; give at least one token")
        needs_room = options.max_new_tokens != 0 and form.own_length(len(ids)) == len(ids)
        # Replicas know more, such as the size of their pools, and check again.
        if len(ids) + needs_room > room.most:
            raise room.refusal(len(ids), ", the output included" if needs_room else "")
        prompts.append(ids)
    form.inputs(prompts[0], options)  # what it refuses must not reach the router
    limit_checks.check_scoring(options, sum(map(len, prompts)), limits)
    return prompts


def _encoded_options(
    options: Options, call: Call, listing: Listing, limits: Limits
) -> dict[str, object]:
    """The options that were given as text."""
    vocabulary = listing.model.vocabulary
    update: dict[str, object] = {}
    if call.negative_prompt is not None:
        if call.options.negative_prompt_ids is not None:
            raise InvalidRequest("give negative_prompt or negative_prompt_ids, not both")
        room = room_for("negative_prompt", listing.backend.max_model_len, limits)
        ids = room.encode(call.negative_prompt, vocabulary, add_special_tokens=True)
        if len(ids) > room.most:
            raise room.refusal(len(ids))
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
