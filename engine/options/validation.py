"""The checks that options must pass against each other and against the model."""

from collections.abc import Iterable, Iterator

from shoal.engine.errors import InvalidRequest
from shoal.engine.options.model import Options
from shoal.engine.options.traits import CutsText, HoldsIds

# Each one adds a candidate for every beam to every step.
_MAX_BEAM_END_IDS = 64


def check_token_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    ids = list(token_ids)
    for extreme in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= extreme < vocab_size:
            raise InvalidRequest(
                f"{name} holds token id {extreme}, outside the vocabulary of {vocab_size} tokens"
            )


def check_options(options: Options, vocab_size: int, *, must_be_whole: bool) -> None:
    check_ids(options, vocab_size)
    for conflict in _conflicts(options, must_be_whole):
        raise InvalidRequest(conflict)


def check_ids(options: Options, vocab_size: int) -> None:
    for name, value, held in options.in_use(HoldsIds):
        check_token_ids(name, held.ids(value), vocab_size)


def _conflicts(options: Options, must_be_whole: bool) -> Iterator[str]:
    num_beams = options.num_beams or 1
    if 1 < num_beams < options.num_choices:
        yield f"num_return_sequences ({options.num_choices}) exceeds num_beams ({num_beams})"
    end_ids = {*(options.eos_token_id or []), *(options.stop_token_ids or [])}
    if num_beams > 1 and len(end_ids) > _MAX_BEAM_END_IDS:
        yield f"beam search takes at most {_MAX_BEAM_END_IDS} eos_token_id and stop_token_ids"
    suppressed = set(options.suppress_tokens or [])
    if options.forced_bos_token_id in suppressed:
        yield "forced_bos_token_id is also in suppress_tokens"
    if options.forced_eos_token_id and suppressed.issuperset(options.forced_eos_token_id):
        yield "forced_eos_token_id is also in suppress_tokens"
    if options.negative_prompt_ids and options.guidance_scale is None:
        yield "negative_prompt_ids needs a guidance_scale"
    if must_be_whole:
        breaking = [name for name, _, _ in options.in_use(CutsText)]
        for name in breaking + ["token_healing"] * bool(options.token_healing):
            yield f"{name} cannot be used with structured output: it could break the document"
        if options.stop_token_ids and options.include_stop_str_in_output:
            yield "include_stop_str_in_output would add a stop token to the structured output"
        if getattr(options.watermarking_config, "debug_mode", False):
            yield "a watermark's debug_mode lifts every ban, so it would break structured output"
    if options.token_healing and options.prompt_logprobs is not None:
        yield "token_healing changes the prompt, so it cannot be used with prompt_logprobs"


def output_limit(options: Options, shown_len: int, context_len: int, max_model_len: int) -> int:
    """How many tokens may follow a prompt. Only `shown_len` counts its padding."""
    room, wanted = max_model_len - context_len, options.max_new_tokens
    if room < 0 or (room == 0 and wanted != 0):
        raise InvalidRequest(
            f"the prompt has {context_len} tokens, and this model's maximum context length is "
            f"{max_model_len} tokens, the output included"
        )
    if wanted is None and options.max_length is not None:
        wanted = options.max_length - shown_len
        if wanted <= 0:
            raise InvalidRequest(
                f"the prompt has {shown_len} tokens, but max_length is {options.max_length}; "
                "raise it, or set max_new_tokens"
            )
    return room if wanted is None else min(wanted, room)
